"""The parts of `feeder.transformers`: model inputs, the training position, and evaluation."""

try:
    import accelerate  # noqa: F401
    import torch  # noqa: F401
    import transformers
except ModuleNotFoundError as error:
    raise ImportError(
        f'feeder.transformers needs {error.name}. Run `pip install "speech-feeder[transformers]"`.'
    ) from error

# If one of these were renamed, its override would never run, and a resume would be silently wrong.
_OVERRIDDEN = (
    "_evaluate",
    "_finalize_training",
    "_init_training_state",
    "_inner_training_loop",
    "_run_epoch",
    "_save_checkpoint",
    "get_resumed_dataloader",
)
if _missing := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
    raise ImportError(
        f"feeder.transformers does not work with transformers {transformers.__version__}, whose "
        f'Trainer has no `{_missing[0]}`. Run `pip install "speech-feeder[transformers]"` to get '
        "a version that works."
    )
