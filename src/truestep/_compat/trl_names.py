"""The private names of TRL."""

from truestep._compat.names import Library, Owner, names

TRL = Library("trl", "1.20")
_LOGS = names("patch", "_metrics _total_train_tokens")

SFT = Owner(
    TRL,
    "trl.trainer.sft_trainer:SFTTrainer",
    _LOGS,
    names("override", "compute_loss"),
    names("patch", "label_smoother"),
)
DPO = Owner(
    TRL,
    "trl.trainer.dpo_trainer:DPOTrainer",
    _LOGS,
    names("override", "_compute_loss"),
    names("patch", "loss_types loss_weights precompute_ref_logps"),
)
GRPO = Owner(
    TRL,
    "trl.trainer.grpo_trainer:GRPOTrainer",
    names("override", "_compute_loss"),
    names("write", "_step entropy_coef _last_world_entropy"),
    names("patch", "_metrics _prepare_inputs _current_train_step_time _entropy_window_stats"),
    names("patch", "loss_type get_high_entropy_mask"),
)
GRPO_CONFIG = Owner(TRL, "trl.trainer.grpo_config:GRPOConfig", names("patch", "steps_per_generation"))
# TRL's fused head takes the balance of every mixture of experts from here.
ROUTERS = Owner(TRL, "transformers.models.mixtral.modeling_mixtral", names("patch", "load_balancing_loss_func"))
# Under TRL's own loss.
ACCELERATOR = Owner(TRL, "accelerate.accelerator:Accelerator", names("patch", "gather gather_for_metrics reduce"))
