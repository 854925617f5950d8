import io
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

from hf_bis import InputError, load_image, load_rollouts, select
from hf_bis.images.pictures import read_image_bytes
from hf_bis.images.references import RootSpec
from tests.samples import png, raw_row, write_corpus, write_jsonl, zipped


def images_named(folder, *paths, **options):
    rollouts = load_rollouts(write_jsonl(folder / "a.jsonl", [raw_row([0.5], image=path) for path in paths]), **options)
    return [images[0] for images in rollouts["images"]]


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_no_path_leaves_the_root_even_through_datasets(tmp_path):
    secret, corpus = put(tmp_path, {"secret.png": png()}) / "secret.png", put(tmp_path / "corpus", {"x/ok.png": png(1)})
    (corpus / "link.png").symlink_to(secret)
    paths = [
        str(secret),
        "../secret.png",
        "x/../../secret.png",
        "..\\secret.png",
        "link.png",
        f"{corpus}/../secret.png",
    ]
    paths += [f"file://{secret}", f"ok.png::file://{secret}", RootSpec(str(tmp_path)).prefix + "secret.png"]
    for image in images_named(corpus, *paths):
        with pytest.raises(InputError, match="--images"):
            read_image_bytes(image)
        with pytest.raises((InputError, FileNotFoundError)):
            datasets.Image().decode_example(image)
    for image in images_named(corpus, "x/ok.png", "./x/ok.png", "x\\ok.png", str(corpus / "x/ok.png")):
        assert datasets.Image().decode_example(image).tobytes() == load_image({"bytes": png(1)}).tobytes()


def test_a_subset_from_someone_else_cannot_choose_its_root(tmp_path, monkeypatch):
    select(write_corpus(tmp_path / "corpus"), 0.5).write(tmp_path / "mine" / "subset.jsonl")
    assert read_image_bytes(load_rollouts(tmp_path / "mine")[0]["images"][0])
    shutil.copytree(tmp_path / "mine", tmp_path / "received")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "another user"))
    with pytest.raises(InputError, match="--images"):
        read_image_bytes(load_rollouts(tmp_path / "received")[0]["images"][0])


@pytest.mark.parametrize("as_zip", [False, True])
def test_paths_from_another_machine_match_only_the_right_picture(tmp_path, as_zip):
    def root(name, files):
        return put(tmp_path, {f"{name}.zip": zipped(files)}) / f"{name}.zip" if as_zip else put(tmp_path / name, files)

    paths = ["/mnt/them/circles/1.png", "D:\\them\\squares\\1.png"]
    both = root("both", {"circles/1.png": png(1), "squares/1.png": png(2), "1.png": png(3)})
    assert [read_image_bytes(image) for image in images_named(tmp_path, *paths, images=both)] == [png(1), png(2)]
    flat = root("flat", {"1.png": png(1)})
    assert read_image_bytes(*images_named(tmp_path, paths[0], images=flat)) == png(1)
    for image in images_named(tmp_path, *paths, images=flat):
        with pytest.raises(InputError, match="is not in"):
            read_image_bytes(image)
    with pytest.raises(InputError, match="is not in"):
        read_image_bytes(
            *images_named(tmp_path, paths[0], images=root("part", {"circles/2.png": png(), "1.png": png()}))
        )


def test_two_corpora_keep_their_own_pictures_in_one_subset(tmp_path):
    for number, name in enumerate("ab"):
        write_jsonl(put(tmp_path / name, {"1.png": png(number)}) / f"{name}.jsonl", [raw_row([0.5], image="1.png")])
    selection = select([tmp_path / "a", tmp_path / "b"], 1)
    selection.write(tmp_path / "a" / "own.jsonl")
    assert [read_image_bytes(each[0]) for each in load_rollouts(tmp_path / "a" / "own.jsonl")["images"]] == [
        png(0),
        png(1),
    ]
    with pytest.warns(UserWarning, match="embed_images"):
        selection.write(tmp_path / "a" / "mmprm.jsonl", format="mmprm")
    with pytest.raises(InputError, match="not known"):
        read_image_bytes(load_rollouts(tmp_path / "a" / "mmprm.jsonl")[1]["images"][0])


def diagram(mode, paper, ink):
    image = Image.new(mode, (32, 16), paper)
    image.paste(Image.new(mode, (16, 16), ink))
    return image


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return {"bytes": buffer.getvalue()}


ROTATED = Image.Exif()
ROTATED[0x0112] = 6


@pytest.mark.parametrize(
    ("image", "ink", "paper"),
    [
        (saved(diagram("L", 255, 0)), 0, 255),
        (saved(diagram("1", 1, 0)), 0, 255),
        (saved(diagram("CMYK", (0, 0, 0, 0), (0, 0, 0, 255)), "JPEG"), 0, 255),
        (saved(diagram("I;16", 65535, 32896)), 128, 255),
        (saved(diagram("F", 1.0, 0.0), "TIFF"), 0, 255),
        (saved(diagram("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))), 0, 255),
        (saved(diagram("RGBA", (255, 255, 255, 0), (255, 255, 255, 255))), 255, 0),
        (saved(diagram("LA", (0, 0), (0, 255))), 0, 255),
        (saved(diagram("L", 9, 0).convert("P"), transparency=9), 0, 255),
        (saved(diagram("L", 255, 0).rotate(90, expand=True), "JPEG", exif=ROTATED), 0, 255),
    ],
    ids=["grey", "bilevel", "CMYK", "16-bit", "float", "clear", "white on clear", "grey clear", "palette", "EXIF"],
)
def test_pictures_look_as_they_do_to_a_person(image, ink, paper):
    pixels = np.asarray(load_image(image), dtype=int)
    assert pixels.shape == (16, 32, 3)
    assert (pixels[8, 4, 0], pixels[8, 28, 0]) == pytest.approx((ink, paper), abs=3)


def test_broken_and_huge_pictures_are_refused():
    for data, message in [
        (b"text", "not a picture"),
        (png()[:300], "broken"),
        (saved(Image.new("1", (9000, 9000)))["bytes"], "limit"),
    ]:
        with pytest.raises(InputError, match=message):
            load_image({"bytes": data, "path": "x.png"})


def test_a_missing_image_does_not_match_a_namesake_higher_up(tmp_path):
    put(tmp_path, {"1.png": png(1), "images/2.png": png(2)})
    with pytest.raises(InputError, match="is not in"):
        read_image_bytes(*images_named(tmp_path, "images/1.png"))
    assert read_image_bytes(*images_named(tmp_path, "images/2.png", images=tmp_path / "images")) == png(2)
