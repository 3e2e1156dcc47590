"""The model that `urbanchunks.label` creates: a base model followed by a relabelling."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.documents import JsonObject, encode_document
from urbanchunks.engine.storage.source import SampleSource
from urbanchunks.io.class_names import get_class_names, normalise_class_name
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.model_schemas import StepsSchema
from urbanchunks.results.models.base import Model
from urbanchunks.results.relabel import Relabelling


@dataclass(frozen=True, kw_only=True)
class RelabelledModel(Model):
    """Applies `base_model`, then `relabelling`. `base_model` may itself be relabelled."""

    base_model: Model
    relabelling: Relabelling

    @classmethod
    def from_base_model(cls, base_model: Model, relabelling: Relabelling) -> Self:
        """Return `base_model` followed by a relabelling step."""
        return cls(
            method=base_model.method,
            features=base_model.features,
            legend=relabelling.legend,
            base_model=base_model,
            relabelling=relabelling,
        )

    @property
    def title(self) -> str:
        """The method's display name."""
        return self.base_model.title

    @property
    def original_model(self) -> Model:
        """The model that was fitted."""
        return self.base_model.original_model

    @property
    def reads_features(self) -> bool:
        """Whether `base_model` reads a store's features."""
        return self.base_model.reads_features

    def get_class_index(self, label: int) -> int:
        """Return the class index of the original model's `label`."""
        return self.relabelling.class_by_label[self.base_model.get_class_index(label)]

    def get_class_aliases(self) -> dict[str, str]:
        """Return the current name of each former class, through every step."""
        names, old_legend = get_class_names(self.legend), self.base_model.legend
        new_names = {
            entry.name: names[label]
            for entry, label in zip(old_legend, self.relabelling.class_by_label, strict=False)
            if entry.name
        }
        old_names = self.base_model.get_class_aliases() | {
            normalise_class_name(name): name for name in new_names
        }
        return {
            alias: new_names[name]
            for alias, name in old_names.items()
            if name in new_names and alias not in map(normalise_class_name, names)
        }

    @property
    def centres(self) -> NDArray[np.float64]:
        """The centres of the clusters that the classes are made of."""
        return np.asarray(getattr(self.base_model, "centres", ()))

    @property
    def m(self) -> float | None:
        """The fuzziness, for the methods that have one."""
        return self.base_model.m

    def validate_source(self, source: SampleSource, *, writes_memberships: bool) -> None:
        """Validate `source` for `base_model`, and require a grid if regions are sieved."""
        self.base_model.validate_source(source, writes_memberships=writes_memberships)
        self.relabelling.get_min_region_cells(source.grid)

    def estimate_memory(self, source: SampleSource, *, writes_memberships: bool) -> MemoryEstimate:
        """Return the larger memory estimate of the labelling and relabelling passes."""
        first = self.base_model.estimate_memory(source, writes_memberships=writes_memberships)
        second = self.relabelling.estimate_memory(
            source.grid, source.chunk_rows, writes_memberships=writes_memberships
        )
        return first.combine_sequential(second)

    def label_source(
        self, source: SampleSource, output_location: str, *, writes_memberships: bool
    ) -> LabellingOutput:
        """Label with the base model beside `output_location`, and relabel into it."""
        if self.relabelling.had_overwrite:
            log_note(
                t"The model's first map was corrected with {Option('overwrite')}, but a model "
                t"does not store those cells, so this map is not. To correct it, run "
                t"`urbanchunks label`.",
                logging.WARNING,
            )
        first = self.base_model.label_source(
            source, f"{output_location}-before", writes_memberships=writes_memberships
        )
        labelling_output = self.relabelling.apply(first.label_map, output_location)
        filesystem.remove(f"{output_location}-before")
        return replace(labelling_output, objective=first.objective)

    def label_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's class, or -1. Raise UserError if sieving, which requires a grid."""
        if self.relabelling.min_area_m2 is not None:
            return super().label_rows(rows)
        return np.append(self.relabelling.class_by_label, -1).astype(np.int32)[
            self.base_model.label_rows(rows)
        ]

    def encode_parameters(self) -> JsonObject:
        """Return the original model's parameters, and every step that follows it."""
        steps = StepsSchema([step.to_schema() for step in self._list_steps()])
        return self.original_model.encode_parameters() | encode_document(steps)

    def _list_steps(self) -> list[Relabelling]:
        earlier_steps = (
            self.base_model._list_steps() if isinstance(self.base_model, RelabelledModel) else []
        )
        return [*earlier_steps, self.relabelling]
