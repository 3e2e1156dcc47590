"""The ingest options that apply to every kind of input."""

from urbanchunks.engine.storage.features import Features
from urbanchunks.errors import UserError
from urbanchunks.messages import MessageLike, Option
from urbanchunks.options.base import option_class
from urbanchunks.options.features import FeatureOptions
from urbanchunks.options.inputs import InputOptions


@option_class
class CommonIngestOptions(FeatureOptions, InputOptions):
    """The options that tables, rasters and clouds share."""

    # The features of the model for which the input is prepared, if any.
    model_features: Features | None = None

    def check_unset(self, input_description: MessageLike, *option_names: str) -> None:
        """Raise `UserError` if any of `option_names`, which do not apply to this input, is set."""
        for name in option_names:
            if getattr(self, name) not in (None, (), {}):
                raise UserError(t"{Option(name)} does not apply to {input_description}.")
