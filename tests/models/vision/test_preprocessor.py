"""Images as people have them, and preprocessor_config.json."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import headwise as hw
from headwise_models import CheckpointError, PromptError, load
from headwise_models._checkpoints.source import Source
from headwise_models._vision.images import open_image
from headwise_models._vision.patches import Patching
from headwise_models._vision.preprocessor import Preprocessor
from models.heads.restated import save_classifier
from tiny_models import edit_json

COLOURS = np.array([[[250, 10, 10], [10, 250, 10], [10, 10, 250]], [[0, 0, 0], [128, 128, 128], [250, 250, 10]]])
RGB = COLOURS.repeat(16, 0).repeat(16, 1).astype(np.uint8)
GREY = RGB[..., 0]
JPEG_ERROR = 2  # levels out of 255, for flat blocks at the best quality
ORIENTATION = 0x0112


def reopened(path, image, **options):
    image.save(path, **options)
    return np.asarray(open_image(path), int)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.gif", "P"), ("a.bmp", "RGB"), ("a.tif", "CMYK")],
)
def test_colour_files_give_their_colours(tmp_path, name, mode):
    image = Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert (reopened(tmp_path / name, image) == RGB).all()


def test_cmyk_jpeg_and_a_misleading_extension(tmp_path):
    found = reopened(tmp_path / "café 1.png", Image.fromarray(RGB).convert("CMYK"), format="JPEG", quality=100)
    assert np.abs(found - RGB).max() <= JPEG_ERROR


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_greyscale_of_any_depth(tmp_path, name, values):
    assert (reopened(tmp_path / name, Image.fromarray(values)) == GREY[..., None]).all()


def test_what_is_transparent_is_white(tmp_path):
    alpha = np.where(np.arange(48) < 16, 0, 255).astype(np.uint8) + np.zeros((32, 1), np.uint8)
    hidden = alpha[..., None] == 0
    assert (reopened(tmp_path / "a.png", Image.fromarray(np.dstack([RGB, alpha]))) == np.where(hidden, 255, RGB)).all()
    found = reopened(tmp_path / "b.png", Image.fromarray(np.dstack([GREY, alpha])))
    assert (found == np.where(hidden, 255, GREY[..., None])).all()
    palette = Image.fromarray(RGB).convert("P", palette=Image.Palette.ADAPTIVE)
    found = reopened(tmp_path / "c.png", palette, transparency=palette.getpixel((0, 0)))
    assert (found[:16, :16] == 255).all()
    assert (found[16:] == RGB[16:]).all()


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png"])
@pytest.mark.parametrize(
    ("tag", "stored"), [(2, RGB[:, ::-1]), (3, np.rot90(RGB, 2)), (6, np.rot90(RGB)), (8, np.rot90(RGB, -1))]
)
def test_a_rotated_photo_is_turned_upright_once(tmp_path, suffix, tag, stored):
    exif, path = Image.Exif(), tmp_path / f"phone.{suffix}"
    exif[ORIENTATION] = tag
    options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {}
    found = reopened(path, Image.fromarray(stored), exif=exif, **options)
    assert np.abs(found - RGB).max() <= JPEG_ERROR
    with Image.open(path) as opened:
        assert (np.asarray(open_image(open_image(opened))) == found).all()


@pytest.mark.parametrize("array", [RGB, RGB / 255, RGB.astype(np.uint16) * 257, RGB.tolist(), torch.tensor(RGB)])
def test_arrays(array):
    assert (np.asarray(open_image(array)) == RGB).all()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (RGB.transpose(2, 0, 1), r"shape \(3, 32, 48\)"),
        (RGB * 1.0, "from 0 to 1"),
        (np.full((4, 4), np.nan), "from 0 to 1"),
        (RGB[:0], "48 x 0 pixels"),
        (None, "a path, a Pillow image or an array"),
        (b"\x89PNG", "a path, a Pillow image or an array"),
    ],
)
def test_bad_arrays_are_refused(image, message):
    with pytest.raises(PromptError, match=message):
        open_image(image)


def test_bad_files_are_refused(tmp_path):
    with pytest.raises(hw.MissingFileError, match=r"absent\.jpg does not exist"):
        open_image(tmp_path / "absent.jpg")
    with pytest.raises(hw.FileError, match="cannot read"):
        open_image(tmp_path)
    path = tmp_path / "a.jpg"
    Image.fromarray(RGB).save(path)
    for content, message in [(path.read_bytes()[:-40], "truncated"), (b"", "not an image"), (b"%!PS-Adobe", "JPEG")]:
        path.write_bytes(content)
        with pytest.raises(hw.FormatError, match=message):
            open_image(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9000, 10_000, 100_000])
def test_an_oversized_picture_is_refused_from_its_header(tmp_path, side):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    png = bytearray((tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(PromptError, match="80,000,000"):
        open_image(tmp_path / "a.png")


def preprocessor(folder, settings):
    (folder / "config.json").write_text("{}")
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return Preprocessor(Source(folder), Patching(3, (8, 8), (2, 2)))


@given(
    st.tuples(st.integers(5, 40), st.integers(5, 40)),
    st.fixed_dictionaries(
        {"size": st.sampled_from([9, {"height": 7, "width": 12}, {"shortest_edge": 10}])},
        optional={
            "do_resize": st.booleans(),
            "default_to_square": st.booleans(),
            "resample": st.sampled_from([0, 1, 2, 3]),
            "do_rescale": st.booleans(),
            "rescale_factor": st.just(0.01),
            "do_normalize": st.booleans(),
            "image_mean": st.sampled_from([0.1, [0.1, 0.2, 0.3]]),
            "image_std": st.just([0.5, 0.25, 2.0]),
            "do_center_crop": st.booleans(),
        },
    ),
    st.sampled_from([6, 15, {"height": 8, "width": 5}]),
    st.sampled_from(["ViT", "DeiT"]),
)
def test_preprocessing_equals_transformers(tmp_path_factory, shape, settings, crop, kind):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    settings = settings | {"crop_size": crop}
    expected = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)(picture).pixel_values[0]
    named = settings | {"image_processor_type": f"{kind}ImageProcessor"}
    pixels, *_ = preprocessor(tmp_path_factory.mktemp("settings"), named)(picture)
    np.testing.assert_allclose(pixels, expected, rtol=1e-6, atol=1e-6)


def test_the_preview_is_the_part_that_the_model_saw(tmp_path):
    settings = {"size": {"shortest_edge": 8}, "do_center_crop": True, "crop_size": {"height": 8, "width": 4}}
    _, preview, _ = preprocessor(tmp_path, settings)(Image.fromarray(RGB))
    assert preview.shape[0] == 2 * preview.shape[1]
    assert (preview[[20, -20], 60:-60] == COLOURS[:, 1:2]).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"image_processor_type": "ConvNextImageProcessor"},
        {"size": {"longest_edge": 9}},
        {"size": 0},
        {"image_std": [1, 0, 1]},
        {"image_mean": [1, 2]},
        {"resample": 9},
        {"do_pad": True},
        {"auto_map": {"AutoImageProcessor": "mine.Processor"}},
    ],
)
def test_settings_that_cannot_be_followed_are_refused(tmp_path, settings):
    save_classifier("ViT", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match=f"{next(iter(settings))}|ConvNext"):
        load(tmp_path)


@pytest.mark.parametrize("case", ["default_to_square", "processor_config.json", "config.json"])
def test_settings_in_other_places_equal_transformers(tmp_path, case):
    save_classifier("ViT", tmp_path)
    settings = {"size": 9, "crop_size": 6, "default_to_square": case != "default_to_square"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    if case == "processor_config.json":
        edit_json(tmp_path / case, image_processor={"size": 7, "image_mean": 0.1})
    if case == "config.json":
        edit_json(tmp_path / case, image_processor_type="DeiTImageProcessor")
    peer = transformers.DeiTImageProcessorPil if case == "config.json" else transformers.ViTImageProcessorPil
    expected = peer.from_pretrained(tmp_path)(Image.fromarray(RGB)).pixel_values[0]
    np.testing.assert_allclose(load(tmp_path).preprocess(RGB)[0], expected, atol=1e-5)


def test_settings_that_would_make_a_huge_input_are_refused(tmp_path):
    with pytest.raises(PromptError, match="1,048,576"):
        preprocessor(tmp_path, {"do_resize": False})(Image.new("RGB", (1025, 1024)))
    with pytest.raises(PromptError, match="80,000,000"):
        preprocessor(tmp_path, {"size": {"shortest_edge": 256}})(Image.new("RGB", (5000, 1)))


@pytest.mark.parametrize(
    ("family", "channels", "white"), [("ViT", 3, [1, 1, 1]), ("ViT", 1, [1]), ("Swin", 3, [2.2489, 2.4286, 2.64])]
)
def test_a_checkpoint_without_settings_takes_its_familys_and_says_so(tmp_path, family, channels, white):
    save_classifier(family, tmp_path, num_channels=channels)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.warns(UserWarning, match=r"no preprocessor_config\.json"):
        model = load(tmp_path)
    np.testing.assert_allclose(model.preprocess(np.ones((5, 5, 3)))[0, :, 0, 0], white, atol=1e-4)


@pytest.mark.parametrize("resizes", [False, True])
@pytest.mark.parametrize("white", [1.0, 255], ids=["floats", "bytes"])
def test_without_rescaling_values_stay_as_they_were_given(tmp_path, white, resizes):
    image = np.random.default_rng(0).integers(256, size=(9, 11, 3), dtype=np.uint8)
    image = image if white == 255 else image / 255
    settings = {"do_rescale": False, "do_resize": resizes, "size": 8}
    expected = transformers.ViTImageProcessorPil(**settings)(image).pixel_values[0]
    np.testing.assert_allclose(preprocessor(tmp_path, settings)(open_image(image))[0], expected, atol=1e-6)
