"""Reads YOLO's and Pascal VOC's label files, of which each photo has one, with the parsers of `supervision`."""

import logging
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import tqdm

from refgen.data.bad_rows import BadRows
from refgen.data.boxed_photos import NO_ID, BoxedPhoto, SourceBox, rounded
from refgen.data.orientation import orient_photos
from refgen.data.readers.fields import whole_number
from refgen.data.readers.photo_folder import PhotoFolder, split_of_folder
from refgen.data.readers.yolo_layout import SPLITS, YoloSplits, lines_of
from refgen.data.records import UNKNOWN_SIZE, Photo, Size
from refgen.data.run_lengths import run_lengths
from refgen.data.splits import usual_spelling
from refgen.errors import RefgenError, explain_errors, require
from refgen.files import decode_text, read_bytes, read_yaml

log = logging.getLogger(__name__)

_YOLO_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*\d+(?:\.0*)?(?:[ \t]+[-+.,\deE]+){4}")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_BOX_VALUES = 5
_VALUES_OF_SMALLEST_POLYGON = 7
_LARGEST_FRACTION = 1.5


def is_yolo_label(file: Path) -> bool:
    """Check whether a file begins with a class's number and four more numbers."""
    return file.suffix.lower() == ".txt" and _YOLO_LINE.match(read_bytes(file)) is not None


def names_yolo_classes(file: PurePosixPath) -> bool:
    """Check whether a file has one of the usual names of YOLO's list of classes."""
    return file.name in (*_NAME_LISTS, "data.yaml")


def is_voc_label(file: Path) -> bool:
    """Check whether a file is XML with an annotation."""
    return file.suffix.lower() == ".xml" and b"<annotation" in read_bytes(file)


@dataclass(frozen=True)
class LabelFolder:
    """A folder of label files.

    Args:
        path: The folder.
        files: All of its files, from `files_under`.
        photos: Where the photos are.
        orientation: The user's choice of `ORIENTATIONS`, if any.
        bad: Takes the label files that cannot be used.
    """

    path: Path
    files: Sequence[PurePosixPath]
    photos: PhotoFolder
    orientation: str | None
    bad: BadRows

    def read_yolo(self, settings_file: Path | None = None) -> list[BoxedPhoto]:
        """Read YOLO's boxes or polygons. `settings_file` is the data.yaml, which by default is looked for."""
        _require_supervision(self.path)
        settings = read_yaml(settings_file) if settings_file else self._yolo_settings()
        names = _class_names(settings.get("names"), settings_file or self.path)
        splits = YoloSplits(settings, [self.path, self.photos.path])
        unlisted = []

        def read(label: PurePosixPath) -> BoxedPhoto:
            photo = self._photo(label, UNKNOWN_SIZE)
            split = splits.of(self.photos.path / photo.file_name)
            if splits and not split:  # It may be another data set's, whose classes have other names.
                unlisted.append(self.photos.path / photo.file_name)
                return BoxedPhoto(photo, [])
            boxes = _yolo_boxes(self.path / label, photo.size, names, has_keypoints="kpt_shape" in settings)
            return BoxedPhoto(photo, boxes, split or split_of_folder(label))

        photos = self._read_all([file for file in self.files if self._has_yolo_objects(file)], read)
        if unlisted:
            message = "%d photos with labels, such as %s, are in none of the splits that are named, and are left out."
            log.warning(message, len(unlisted), unlisted[0])
            self.bad.left_out += [f"{file} is in none of the splits that are named." for file in unlisted]
        return photos

    def read_voc(self) -> list[BoxedPhoto]:
        """Read Pascal VOC's boxes, whose corners count from 1, and any polygons."""
        _require_supervision(self.path)
        splits = {}
        for file in self.files:
            if file.parent.name == "Main" and usual_spelling(file.stem) in SPLITS:
                names = [PurePosixPath(line).name for line in lines_of(self.path / file)]
                splits.update(dict.fromkeys(names, usual_spelling(file.stem)))

        def read(label: PurePosixPath) -> BoxedPhoto:
            root = _parse_xml(self.path / label)
            if root.find("object") is None:
                return BoxedPhoto(Photo(NO_ID, "", *UNKNOWN_SIZE), [])
            width, height = (whole_number(root.findtext(f"size/{side}")) or 0 for side in ("width", "height"))
            photo = self._photo(label, (width, height) if min(width, height) > 0 else UNKNOWN_SIZE)
            boxes = _voc_boxes(self.path / label, root, photo.size)
            return BoxedPhoto(photo, boxes, splits.get(label.stem) or split_of_folder(label))

        return self._read_all([file for file in self.files if file.suffix.lower() == ".xml"], read)

    def _read_all(
        self, labels: Sequence[PurePosixPath], read: Callable[[PurePosixPath], BoxedPhoto]
    ) -> list[BoxedPhoto]:
        return self.bad.read_all(tqdm(labels, "Reading labels", unit=" files", delay=5), read)

    def _photo(self, label: PurePosixPath, size: Size) -> Photo:
        file = self.photos.of_label(label)
        require(file, f"{self.photos.path} has no photo for {self.path / label}. Check --images.")
        (photo,) = orient_photos([Photo(NO_ID, str(file), *size)], self.photos.path, self.orientation, BadRows())
        return photo

    def _has_yolo_objects(self, file: PurePosixPath) -> bool:
        """Tell a label file, even a damaged one, from an empty one and from a list of names or photos."""
        if file.suffix.lower() != ".txt" or file.name in _NAME_LISTS:
            return False
        return is_yolo_label(self.path / file) or bool(self.photos.of_label(file) and lines_of(self.path / file))

    def _yolo_settings(self) -> dict[str, Any]:
        """Find the classes' names and the splits: in a YAML file, or else in lists such as classes.txt."""
        yaml_files = [file for file in self.files if file.suffix.lower() in (".yaml", ".yml") and not file.parent.name]
        named = [settings for file in yaml_files if "names" in (settings := read_yaml(self.path / file))]
        require(len(named) < 2, f"{self.path} has several YAML files with names. Give the right one as the source.")
        if named:
            return named[0]
        lists = {_listed_names(self.path / file) for file in self.files if file.name in _NAME_LISTS}
        require(
            len(lists) == 1,
            f"{self.path} has YOLO labels, and {'lists of classes that differ' if lists else 'no names of classes'}. "
            "Give the folder that holds data.yaml, or add a classes.txt with one name in each line.",
        )
        photo_lists = {file.stem: str(file) for file in self.files if _is_photo_list(file)}
        return {"names": list(lists.pop()), **photo_lists}


def _listed_names(file: Path) -> tuple[str, ...]:
    """Read a list of classes, and refuse an empty line before a name, which leaves that name's number in doubt."""
    names = tuple(line.strip() for line in decode_text(read_bytes(file), file).rstrip().splitlines())
    if "" in names:
        raise RefgenError(
            f"{file}, line {names.index('') + 1} is empty, and the lines give the classes their numbers. "
            "Delete it or, if a class has that number, name the class there."
        )
    return names


def _is_photo_list(file: PurePosixPath) -> bool:
    """Check for Darknet's list of a split's photos, such as valid.txt."""
    return file.suffix == ".txt" and not file.parent.name and usual_spelling(file.stem) in SPLITS


def _require_supervision(source: Path) -> None:
    warnings.filterwarnings("ignore", message="OpenCV", module="supervision")  # Its parsers do without.
    with explain_errors(f"{source} needs supervision", "Run: pip install 'refgen[annotate]'", (ImportError,)):
        import supervision  # noqa: F401


def _class_names(names: Any, source: Path) -> dict[int | None, str]:
    by_number = dict(enumerate(names)) if isinstance(names, list) else names
    require(by_number and isinstance(by_number, dict), f"{source} has no names of classes. List them under names.")
    return {whole_number(number): str(name) for number, name in by_number.items() if name is not None}


def _yolo_boxes(file: Path, size: Size, names: Mapping[int | None, str], has_keypoints: bool) -> list[SourceBox]:
    from supervision.dataset.formats.yolo import yolo_annotations_to_detections

    boxes = []
    for number, line in enumerate(lines_of(file), 1):
        place = f"{file}, object {number}"
        values = line.split()[: _BOX_VALUES if has_keypoints else None]
        is_polygon = len(values) >= _VALUES_OF_SMALLEST_POLYGON
        with explain_errors(f"{place} is no YOLO label", "Correct it.", (ValueError,)):
            found = yolo_annotations_to_detections([" ".join(values)], size, with_masks=is_polygon)
        require(
            (found.xyxy[0, 2:] <= [_LARGEST_FRACTION * side for side in size]).all(),
            f"{place} is '{line[:80]}', and YOLO's numbers are shares of the photo's sides. Divide by those.",
        )
        assert found.class_id is not None
        class_id = int(found.class_id[0])
        if class_id not in names:
            raise RefgenError(f"{place} has the class {class_id}, which has no name. Add it to the list of names.")
        boxes.append(_source_box(found, names[class_id], class_id))
    return boxes


def _parse_xml(file: Path) -> Any:
    from defusedxml import ElementTree

    with explain_errors(f"{file} is not valid XML", "Correct it.", (SyntaxError, ValueError, LookupError)):
        return ElementTree.fromstring(read_bytes(file))


def _voc_boxes(file: Path, root: Any, size: Size) -> list[SourceBox]:
    from supervision.dataset.formats.pascal_voc import detections_from_xml_obj

    with explain_errors(f"{file} is no Pascal VOC annotation", "Correct it.", (ValueError,)):
        found, names = detections_from_xml_obj(root, [], size)
    assert found.class_id is not None
    return [_source_box(found[index], names[class_id].strip()) for index, class_id in enumerate(found.class_id)]


def _source_box(found: Any, category: str, category_id: int | None = None) -> SourceBox:
    """Convert supervision's `Detections` of one object."""
    left, top, right, bottom = found.xyxy[0].tolist()
    mask = run_lengths(found.mask[0]) if found.mask is not None and found.mask.any() else None
    return SourceBox(rounded((left, top, right - left, bottom - top)), category, category_id, mask=mask)
