"""The private names of Transformers, Accelerate and Lightning."""

from truestep._compat.names import Library, Owner, names

TRANSFORMERS = Library("transformers", "5.27", tested_from="5.19")

TRAINER = Owner(
    TRANSFORMERS,
    "transformers.trainer:Trainer",
    names("override", "_prepare_for_training _load_optimizer_and_scheduler _save_optimizer_and_scheduler"),
    names("override", "_clip_grad_norm _get_grad_norm get_batch_samples set_initial_training_values evaluation_loop"),
    names("patch", "training_step prediction_step _get_num_items_in_batch loss_is_scaled_for_ga"),
    names("create", "current_gradient_accumulation_steps", "sometimes"),
)
TRAINING_ARGUMENTS = Owner(
    TRANSFORMERS,
    "transformers.training_args:TrainingArguments",
    names("patch", "average_tokens_across_devices gradient_accumulation_steps eval_accumulation_steps"),
)
REBALANCING_SAMPLER = Owner(
    TRANSFORMERS, "transformers.trainer_pt_utils:BatchRebalanceSampler", names("patch", "_yield_global_batch")
)
MODEL_CONFIG = Owner(
    TRANSFORMERS, "transformers.configuration_utils:PreTrainedConfig", names("read", "_attn_implementation", "hint")
)
CALLBACK_HANDLER = Owner(
    TRANSFORMERS,
    "transformers.trainer_callback:CallbackHandler",
    names("patch", "on_pre_optimizer_step on_optimizer_step"),
)

ACCELERATE = Library("accelerate", "1.16", tested_from="1.14")

ACCELERATOR = Owner(ACCELERATE, "accelerate.accelerator:Accelerator", names("patch", "backward unscale_gradients"))
GRADIENT_STATE = Owner(ACCELERATE, "accelerate.state:GradientState", names("patch", "sync_gradients", "sometimes"))
SAMPLER_SHARD = Owner(
    ACCELERATE, "accelerate.data_loader:BatchSamplerShard", names("patch", "even_batches", "sometimes")
)
ACCELERATED_OPTIMIZER = Owner(
    ACCELERATE,
    "accelerate.optimizer:AcceleratedOptimizer",
    names("write", "_is_overflow"),
    names("patch", "step"),
    names("read", "accelerator_state gradient_state scaler"),
)
ACCELERATED_DEEPSPEED = Owner(
    ACCELERATE, "accelerate.utils.deepspeed:DeepSpeedOptimizerWrapper", names("write", "__has_overflow__")
)

LIGHTNING = Library("lightning", "2.6")
_PLUGINS = "lightning.pytorch.plugins.precision"

# Some of these are read plainly, but only once the weights have moved.
LIGHTNING_OPTIMIZER = Owner(
    LIGHTNING,
    "lightning.pytorch.core.optimizer:LightningOptimizer",
    names("read", "_strategy _on_before_step _on_after_step"),
)
PRECISION = Owner(LIGHTNING, f"{_PLUGINS}.precision:Precision", names("read", "_after_closure"))
MIXED_PRECISION = Owner(LIGHTNING, f"{_PLUGINS}.amp:MixedPrecision", names("read", "scaler"))
# It scales the loss by this one, and truestep's plugin unscales the gradients.
FSDP_PRECISION = Owner(LIGHTNING, f"{_PLUGINS}.fsdp:FSDPPrecision", names("write", "scaler"))
LIGHTNING_MODULE = Owner(LIGHTNING, "lightning.pytorch.core.module:LightningModule", names("patch", "_current_fx_name"))
