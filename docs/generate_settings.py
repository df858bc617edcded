"""Writes docs/reference/settings.md from the structs that define the settings. Run `make docs`.

Names, types and defaults come from the structs, and descriptions from their attribute docstrings.
This file and settings_template.txt decide only where each setting stands on the page.
"""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import inspect as types

from feeder._collate.spec import BatchSettings
from feeder._config import config
from feeder._corpus.settings import CorpusSettings
from feeder._dsp.spectrogram.settings import MelSettings, SpectrumSettings
from feeder._features import settings as groups
from feeder._features.kinds.sequence import PartSettings
from feeder._features.kinds.spectrogram import PresetSettings
from feeder._features.registry import KINDS
from feeder._features.related import RelatedSettings
from feeder._features.spec import CommonFieldSettings
from feeder._features.transforms import TRANSFORMS, CommonTransformSettings
from feeder._sampling.settings import SamplerSettings, SplitSettings

PAGE = Path(__file__).parent / "reference" / "settings.md"
TEMPLATE = Path(__file__).parent / "settings_template.txt"

STREAM = (config.StreamSettings, SamplerSettings, config.SubsetSettings, BatchSettings)
# The sections for a stream's settings. A setting that is in none stands under "Streams".
STREAM_TOPICS = {
    "batching": "batch_size batch_seconds batch_tokens budget_field pack_length count_padding "
    "max_batch_size quadratic_seconds step_multiple drop_last equal_rows shuffle sampler buckets "
    "bucket_by",
    "choosing_clips": "min_seconds max_seconds where exclude max_speakers max_per_speaker",
    "mixing": "weights balance temperature repeat",
    "text": "symbols speakers text_function tokenizer",
    "crops": "crop_samples crop_frames short_clips resample_crops",
}
# Each is its table, its name, and the anchor of its full description.
COMMON = [
    ("corpora.NAME", "path", "corpora"),
    ("streams.NAME", "corpora", "streams"),
    ("streams.NAME", "recipe", "streams"),
    ("streams.NAME", "fields", "streams"),
    ("streams.NAME", "split", "streams"),
    ("streams.NAME", "seed", "streams"),
    ("streams.NAME", "batch_size", "batching"),
    ("streams.NAME", "batch_seconds", "batching"),
    ("streams.NAME", "max_seconds", "choosing-clips"),
    ("streams.NAME", "symbols", "text-and-speakers"),
    ("split", "dev_fraction", "split"),
    ("server", "workers", "server"),
]
# The groups that several kinds of field share, under the anchors of their sections.
SHARED_GROUPS = {
    "padding": [groups.PaddingSettings],
    "type-and-shape": [groups.OutputSettings],
    "sources": [
        groups.AudioSettings,
        groups.CorpusArraySettings,
        groups.SourceFieldSettings,
        groups.LengthMatchSettings,
        groups.StoreSettings,
    ],
    "spectrograms": [PresetSettings, SpectrumSettings, MelSettings],
}
RECIPE_KINDS = ("windows", "noise", "position")
RECIPE_SETTINGS = {
    CorpusSettings: "optional start_sample stop_sample",
    SamplerSettings: "utterances repeat_below",
    groups.PaddingSettings: "pad_extra width_of width_scale length_multiple context",
    PartSettings: "until",
    SpectrumSettings: "sample_multiple silence_samples frame_multiple spectral_subtraction",
    MelSettings: "mel_triangles filter_sample_rate zero_value",
}
LARGE = 10**6  # Limits from this size on only guard against typing errors, and are not shown.
WIDTH = 110


class Setting(NamedTuple):
    """A key of a config file, with the text of its attribute docstring."""

    name: str
    field: types.Field
    description: str
    struct: type  # the struct that defines it, which may be a base class

    @property
    def is_for_recipes(self) -> bool:
        return self.name in RECIPE_SETTINGS.get(self.struct, "").split()


@cache
def docstrings(struct: type) -> dict[str, str]:
    """Python does not keep attribute docstrings, so they are read from the source."""
    body = ast.parse(inspect.getsource(struct)).body[0].body
    return {
        attribute.target.id: " ".join(following.value.value.split())
        for attribute, following in pairwise(body)
        if isinstance(attribute, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def settings_of(*structs: type) -> list[Setting]:
    """Lists the settings of these structs."""
    found = []
    for struct in structs:
        for field in types.type_info(struct).fields:
            owner = next(c for c in struct.__mro__ if field.name in inspect.get_annotations(c))
            if not (text := docstrings(owner).get(field.name)):
                raise ValueError(f"{owner.__name__}.{field.name} needs an attribute docstring.")
            found.append(Setting(field.encode_name, field, text, owner))
    return found


def describe_type(info: types.Type) -> str:
    match info:
        case types.UnionType():
            options = (each for each in info.types if not isinstance(each, types.NoneType))
            return join(dict.fromkeys(map(describe_type, options)), "or")
        case types.LiteralType():
            return join(sorted(map(code, info.values)), "or")
        case types.IntType():
            return "integer" + describe_limits(info)
        case types.FloatType():
            return "number" + describe_limits(info)
        case types.VarTupleType():
            return "`[low, high]`" if info.min_length == info.max_length == 2 else "list"
        case types.DictType() | types.StructType():
            return "table"
        case types.BoolType():
            return "boolean"
        case types.StrType():
            return "string"
    raise ValueError(f"This script cannot describe {info} yet.")


def describe_limits(info: types.IntType | types.FloatType) -> str:
    limits = {"≥": info.ge, ">": info.gt, "≤": info.le, "<": info.lt}
    shown = {sign: n for sign, n in limits.items() if n is not None and abs(n) < LARGE}
    if shown.keys() == {"≥", "≤"}:
        return f" from {info.ge:g} to {info.le:g}"
    return " and".join(f" {sign} {n:g}" for sign, n in shown.items())


def entry(setting: Setting) -> str:
    facts, default = describe_type(setting.field.type), setting.field.default
    # The parser fills in some settings that their struct requires. Their docstrings say how.
    if setting.field.required and "By default" not in setting.description:
        facts += "; required"
    elif default not in (msgspec.NODEFAULT, None, "", ()):
        facts += f"; default {code(default)}"
    return wrap(f"- **`{setting.name}`** ({facts}). {setting.description}", indent="  ")


def entries(settings: Iterable[Setting]) -> str:
    return "\n".join(entry(each) for each in settings if not each.is_for_recipes)


def recipe_entries(struct: type) -> str:
    own = (each for each in settings_of(struct) if each.struct is struct)
    return "\n".join(entry(each) for each in own if each.is_for_recipes)


def common_table() -> str:
    tables = {
        "corpora.NAME": settings_of(CorpusSettings),
        "streams.NAME": settings_of(*STREAM),
        "split": settings_of(SplitSettings),
        "server": settings_of(config.ServerSettings),
    }
    rows = ["| Setting | In the table | Meaning |", "|---|---|---|"]
    for table, name, anchor in COMMON:
        (text,) = (each.description for each in tables[table] if each.name == name)
        first_sentence = re.split(r"(?<=\.) ", text)[0]
        rows.append(f"| [`{name}`](#{anchor}) | `[{table}]` | {first_sentence} |")
    return "\n".join(rows)


def shared_group(group: type) -> str:
    kinds = [f"`{kind}`" for kind, spec in KINDS.items() if group in spec.groups]
    others = [f"`{kind}`" for kind, spec in KINDS.items() if group not in spec.groups]
    which = f"all kinds except {join(others)}" if len(others) < len(kinds) else join(kinds)
    return paragraphs(wrap(f"For {which}:"), entries(settings_of(group)))


def field_kind(kind: str) -> str:
    spec, own, links = KINDS[kind], list(KINDS[kind].groups), []
    for anchor, shared in SHARED_GROUPS.items():
        if taken := [group for group in shared if group in own]:
            names = [f"`{each.name}`" for each in settings_of(*taken)]
            section = f"[{anchor.replace('-', ' ')}](#{anchor})"
            links.append(f"{section} ({', '.join(names)})" if anchor == "sources" else section)
            own = [group for group in own if group not in shared]
    sentences = [inspect.getdoc(spec)]
    sentences += [f"It accepts the settings for {join(links)}."] if links else []
    sentences += [f"By default, `{key}` is {code(value)}." for key, value in spec.defaults.items()]
    return paragraphs(f"### `{kind}` fields", wrap(" ".join(sentences)), entries(settings_of(*own)))


def transform(struct: type) -> str:
    return paragraphs(wrap(inspect.getdoc(struct)), entries(settings_of(struct)))


def render() -> str:
    stream = {each.name: each for each in settings_of(*STREAM)}
    topics = {
        topic: entries([stream.pop(name) for name in names.split()])
        for topic, names in STREAM_TOPICS.items()
    }
    return TEMPLATE.read_text("utf-8").format(
        **topics,
        shared={name: paragraphs(*map(shared_group, each)) for name, each in SHARED_GROUPS.items()},
        common=common_table(),
        sections=entries(settings_of(config.ConfigSections)),
        server=entries(settings_of(config.ServerSettings)),
        corpora=entries(settings_of(CorpusSettings)),
        streams=entries(stream.values()),
        number_range=entries(settings_of(config.NumberRange)),
        split=entries(settings_of(SplitSettings)),
        every_field=entries(settings_of(CommonFieldSettings)),
        masks=entries(settings_of(groups.MaskSettings)),
        kinds=paragraphs(*(field_kind(kind) for kind in KINDS if kind not in RECIPE_KINDS)),
        parts=entries(settings_of(PartSettings)),
        spectrum=entries(settings_of(PresetSettings, SpectrumSettings)),
        mel=entries(each for each in settings_of(MelSettings) if each.struct is MelSettings),
        every_transform=entries(settings_of(CommonTransformSettings)),
        transforms=paragraphs(*map(transform, TRANSFORMS.values())),
        related=entries(settings_of(RelatedSettings)),
        for_recipes={struct.__name__: recipe_entries(struct) for struct in RECIPE_SETTINGS},
        recipe_kinds=paragraphs(*map(field_kind, RECIPE_KINDS)),
    )


def code(value: object) -> str:
    """Formats a value as it is written in TOML."""
    return f"`{json.dumps(value).replace('Infinity', 'inf')}`"


def join(words: Iterable[str], conjunction: str = "and") -> str:
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def wrap(text: str, indent: str = "") -> str:
    """Code stays on one line, because a line that begins with `-` or `>` would start a block."""
    text = re.sub(r"`[^`]*`", lambda match: match[0].replace(" ", "\0"), " ".join(text.split()))
    lines = textwrap.wrap(
        text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
