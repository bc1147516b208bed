"""Returning FSDP2 to its state between steps, from wherever an exception left it.

torch's `reset_iter_state()` does not serve: 2.11 lacks it, it waits for pending all-gathers, and it raises before the
first forward.
"""

from __future__ import annotations

from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from truestep._compat import assign


def reset_state(state: Any) -> None:
    _join_streams(state._comm_ctx)
    state._modules_to_run_forward.clear()
    assign(state, _training_state=TrainingState.IDLE)
    assign(state._state_ctx, iter_forward_root=None, post_backward_final_callback_queued=False)
    # It is empty until the first forward, and its names differ among versions of torch.
    comms = vars(state._comm_ctx)
    assign(state._comm_ctx, **{name: None for name in ("all_gather_state", "reduce_scatter_state") if name in comms})
    for name in ("post_forward_order", "reduce_scatter_states", "_last_post_reduce_events"):
        comms.get(name, []).clear()


def _join_streams(context: Any) -> None:
    """Keep the buffers about to be dropped from being reused or unmapped while another stream still works on them.

    This takes the place of the events that are dropped with them, and does not hold up the host.
    """
    streams = [stream for name, stream in vars(context).items() if name.endswith("_stream")]
    if streams:
        current = context.device_handle.current_stream()
        for stream in streams:
            current.wait_stream(stream)
        for stream in streams:
            stream.wait_stream(current)


def reset_group(group: Any) -> None:
    assign(group, _all_gather_result=None, _post_reduce_event=None, _all_reduce_state=None)
    assign(group, _reshard_after_forward_event=None, _training_state=TrainingState.IDLE)
    group._post_forward_indices.clear()
    # The failure may have come between two parameters of the unit, or before the unit noted its new state.
    for param in group.fsdp_params:
        if param.all_gather_outputs:
            param.to_sharded()
    group._to_sharded()
