"""The checker: running two scripts under the recorder, and comparing what they recorded."""
