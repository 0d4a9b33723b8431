"""What the words of a file or directory name suggest about its patient."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from convformer.data.names import normalize_name

# The patterns match the result of `tokenize_name`.
# A collection has many patients: a site, a diagnosis or a split.
_COLLECTION = (
    r"(?:site|cent(?:er|re)|hospital|clinic|institution|vendor|scanner|cohort|batch|group|class"
    r"|fold|source|domain|part|dataset)(?: ?[a-z]| \d\d?)?"
    r"|benign|malignant|(?:ab)?normal|healthy|diseased?|controls?|pos(?:itive)?|neg(?:ative)?"
    r"|tumou?r|cancer|lesion|melanoma|nevus|covid|pneumonia|glaucoma|glioma|meningioma|[hl]gg"
    r"|(?:fe)?male|internal|external|(?:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?: ?set)?"
)
# An acquisition is one of a patient's scans: a time point, a side, a view or a modality.
_ACQUISITION = (
    r"(?:visit|ses(?:sion)?|time ?point|day|week|month|year|phase|view)(?: \d+)?|v\d|tp?\d(?:w|ce)?"
    r"|baseline|follow ?up|pre(?:op)?|post(?:op)?|before|after|left|right|od|os|ed|es"
    r"|axial|coronal|sagittal|ct|mri?|pet|flair|dwi|adc|slice|frame"
)
_NOUN = r"case|image|img|scan|sample|volume|vol|study|exam|series|id|patient|subject|sub"
_PATIENT_ID = re.compile(r"\b(?:patient|pat|pt|subject|subj|sub|participant)(?: id)? (\d+)\b")
_SLICE_INDEX = re.compile(r"\b(?:slice|frame) \d+$")
_DATASET_PREFIX_FRACTION = 0.8  # a first word of this fraction of all names is not a patient's


def tokenize_name(name: str) -> str:
    """Return lowercase words and numbers, joined by spaces: "Frame01L" gives "frame 01 l".

    Codes such as "p001" and hexadecimal hashes stay whole.
    """
    text = " ".join(re.findall(r"[^\W_]+", normalize_name(name)))
    text = re.sub(r"\b(?![a-f]+\d)([^\W\d]{3,})(\d+[a-z]{0,2})\b", r"\1 \2", text)
    text = re.sub(r"\b(patient|subject|case)(\d+)([a-z]+)(\d+)\b", r"\1 \2 \3 \4", text)
    return re.sub(r"\b([a-z]{0,2}\d{2,}|\d)([a-z]{1,2})\b", r"\1 \2", text)


def is_category_name(name: str) -> bool:
    """Whether a directory name denotes a collection or an acquisition, such as "siteA" or "T1"."""
    pattern = rf"(?:{_COLLECTION}|{_ACQUISITION})(?: (?:data|images|cases|scans|patients))?"
    return bool(re.fullmatch(pattern, tokenize_name(name)))


def has_patient_id(name: str) -> bool:
    """Whether the name contains a numbered patient, such as "patient007" or "sub-01"."""
    return bool(_PATIENT_ID.search(tokenize_name(name)))


def group_related_names(names: Sequence[str]) -> list[list[str]]:
    """Return the groups of names that appear to be several scans of one patient.

    "anna_1" and "anna_2" are a group if other names start differently. "case_1" and "case_2" are
    not, nor are "benign_1" and "malignant_1".
    """
    texts = {name: tokenize_name(name) for name in names}
    words = {
        name: re.sub(rf"\b(?:{_COLLECTION}|{_NOUN})\b", " ", text).split()
        for name, text in texts.items()
    }
    _remove_dataset_prefix(list(words.values()))
    # A word that follows several first words describes a scan, as in anna_knee and ben_knee.
    word_pairs = {tuple(name_words[:2]) for name_words in words.values() if len(name_words) > 1}
    second_word_counts = Counter(second for _, second in word_pairs)
    groups = defaultdict(list)
    for name, text in texts.items():
        if match := _PATIENT_ID.search(text):
            groups[match[1]].append(name)
        elif (match := _SLICE_INDEX.search(text)) and len(words[name]) <= 2:
            groups[text[: match.start()] or "volume"].append(name)
        elif words[name]:
            groups[_find_patient_key(words[name], second_word_counts)].append(name)
    # Each collection may count from 1, so equal numbers alone do not relate two names.
    return [
        group
        for key, group in groups.items()
        if len(group) > 1
        and (not re.search(r"\d", key) or len({tuple(words[name]) for name in group}) > 1)
    ]


def _remove_dataset_prefix(word_lists: Sequence[list[str]]) -> None:
    """Remove, in place, the leading words that nearly all of the lists share."""
    while counts := Counter(words[0] for words in word_lists if len(words) > 1):
        ((prefix, count),) = counts.most_common(1)
        if count < _DATASET_PREFIX_FRACTION * len(word_lists):
            return
        for words in word_lists:
            if len(words) > 1 and words[0] == prefix:
                del words[0]


def _find_patient_key(words: Sequence[str], second_word_counts: Counter[str]) -> str:
    """The first word that is no acquisition, with the next one if the two form a full name."""
    text = re.sub(rf"^(?:(?:{_ACQUISITION}) )+", "", " ".join(words))
    first, second, *_ = [*text.split(), ""]
    is_surname = (
        (first + second).isalpha()
        and len(second) > 2
        and second_word_counts[second] < 2
        and not re.fullmatch(_ACQUISITION, second)
    )
    return f"{first} {second}" if is_surname else first
