"""Rows with images: every layout and kind of file gives what the model's own processor would, or a clear refusal."""

import base64
import io
import json
import struct
import tracemalloc
import zlib
from functools import cache, partial

import numpy as np
import pytest
import torch
from datasets import Dataset, List
from datasets import Image as ImageFeature
from PIL import Image
from transformers import AutoTokenizer
from trl import DatasetMixtureConfig
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling, DataCollatorForVisionLanguageModeling

from chunk_trl import inspect_data
from chunk_trl.data import DataArguments, prepare_dpo, prepare_sft
from chunk_trl.data.image_batches import ImageCollator, vision_of
from chunk_trl.data.readers.pictures import find_picture
from chunk_trl.errors import InputError, RunError
from chunk_trl.models.vision import Vision
from tests.launch.runs import write_rows
from tests.seeing import FAMILIES, QUESTION, colour_rows, paint, save_seeing
from tests.tiny import save_tiny


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda kind="idefics3": save_seeing(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def prepare(models):
    load = cache(lambda kind: Vision.load(models(kind)))

    def prepare(data, kind="idefics3", function=prepare_sft, flags=None, **settings):
        args, tokenizer = DataArguments(dataset_name=data, **flags or {}), AutoTokenizer.from_pretrained(models(kind))
        settings = {"mixture": DatasetMixtureConfig(test_split_size=0)} | settings
        return function(args, tokenizer, load_vision=partial(load, kind), **settings)

    return prepare


def batch_of(data):
    return ImageCollator(DataCollatorForLanguageModeling(0), vision_of(data.train))(list(data.train))


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def chat(question, answer="red", **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **more}


ROWS = [(["a.png"], "red"), ([], "none"), (["b.png", "a.png"], "blue,red")]


def each_layout(folder):
    def encoded(name):
        return base64.b64encode((folder / name).read_bytes()).decode()

    def parts(make):
        return [chat([*map(make, names), {"type": "text", "text": QUESTION}], answer) for names, answer in ROWS]

    placed = [chat("<image>" * len(names) + QUESTION, answer, images=names) for names, answer in ROWS]
    llava = [
        {
            "conversations": [
                {"from": "human", "value": "<image>\n" * len(names) + QUESTION},
                {"from": "gpt", "value": a},
            ]
        }
        | ({"image": names[0] if len(names) == 1 else names} if names else {})
        for names, a in ROWS
    ]
    in_files = {
        "llama_factory": placed,
        "llava": llava,
        "swift": [{"query": QUESTION, "response": answer, "images": names} for names, answer in ROWS],
        "numbered": [chat(QUESTION, a, **{f"image_{n}": f for n, f in enumerate(names, 1)}) for names, a in ROWS],
        "absolute": [row | {"images": [str(folder / name) for name in row["images"]]} for row in placed],
        "trl": [row | {"images": names} for row, (names, _) in zip(parts(lambda _: {"type": "image"}), ROWS)],  # noqa: B905
        "qwen": parts(lambda name: {"type": "image", "image": (folder / name).as_uri()}),
        "openai": parts(lambda n: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(n)}"}}),
        "anthropic": parts(lambda name: {"type": "image", "source": {"type": "base64", "data": encoded(name)}}),
        "gemini": parts(lambda name: {"inlineData": {"mimeType": "image/png", "data": encoded(name)}}),
        "ollama": [chat(QUESTION, answer) for _, answer in ROWS],
    }
    for row, (names, _) in zip(in_files["ollama"], ROWS, strict=True):
        row["messages"][0]["images"] = list(map(encoded, names))
    for name, rows in in_files.items():
        yield name, write_rows(folder / f"{name}.jsonl", rows)

    held = [row | {"images": [{"bytes": (folder / n).read_bytes()} for n in row["images"]]} for row in placed]
    table = Dataset.from_list(held).cast_column("images", List(ImageFeature()))
    table.to_parquet(folder / "rows.parquet")
    yield from {"dataset": table, "stream": table.to_iterable_dataset(), "parquet": folder / "rows.parquet"}.items()

    for kind in ("jsonl", "csv"):
        for name in ("a.png", "b.png"):
            (folder / kind).mkdir(exist_ok=True)
            (folder / kind / name).write_bytes((folder / name).read_bytes())
    write_rows(folder / "jsonl/metadata.jsonl", [{"file_names": n, "question": QUESTION, "answer": a} for n, a in ROWS])
    cells = ["a.png", "", '"[""b.png"", ""a.png""]"']
    lines = [f'{cell},{QUESTION},"{answer}"\n' for cell, (_, answer) in zip(cells, ROWS, strict=True)]
    (folder / "csv/metadata.csv").write_text("".join(["file_name,question,answer\n", *lines]))
    yield from {"metadata.jsonl": folder / "jsonl", "metadata.csv": folder / "csv"}.items()


@pytest.fixture
def folder(tmp_path):
    paint(tmp_path / "a.png", "red")
    paint(tmp_path / "b.png", "blue", (12, 30))
    return tmp_path


def test_every_layout_gives_the_same_tensors(prepare, folder):
    first = None
    for name, source in each_layout(folder):
        data = prepare(source)
        first = first or batch_of(data)
        assert len(first["input_ids"]) == 3
        assert_same(batch_of(data), first)
        assert not [line for line in data.inspection.notes + data.inspection.warnings if "ot used" in line], name
        assert "Not read" not in data.inspection.summary(), name


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_batch_is_that_of_trls_collator_with_the_loss_on_the_answers(kind, prepare, folder):
    rows = [chat("<image>" * len(names) + QUESTION, answer, images=names) for names, answer in ROWS[::2]]
    rows[0]["messages"] += chat("And <image> this?", "blue")["messages"]
    rows[0]["images"] = ["a.png", "b.png"]
    data = prepare(write_rows(folder / "rows.jsonl", rows), kind)
    ours, processor = batch_of(data), vision_of(data.train).processor

    for row in rows:
        row["images"] = [Image.open(folder / name) for name in row["images"]]
        for message in row["messages"]:
            pieces = [[{"type": "image"}, {"type": "text", "text": t}] for t in message["content"].split("<image>")]
            message["content"] = [part for piece in pieces for part in piece][1:]
    processor.tokenizer.padding_side = "right"
    theirs = dict(DataCollatorForVisionLanguageModeling(processor)(rows))
    labels, _ = ours.pop("labels"), theirs.pop("labels")
    assert_same(ours, theirs)
    learned = [processor.tokenizer.decode(row[row != -100]) for row in labels]
    assert learned == ["red<done>blue<done>", "blue,red<done>"]


def test_a_caption_is_the_answer_to_its_image_alone(prepare, folder):
    write_rows(folder / "metadata.jsonl", [{"file_name": "a.png", "text": "red"}])
    assert_same(
        batch_of(prepare(folder)), batch_of(prepare(Dataset.from_list([chat("<image>", image=str(folder / "a.png"))])))
    )


def opened(image, form, **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return find_picture(buffer.getvalue(), None).open()


@pytest.mark.parametrize(
    ("image", "form", "options", "shown"),
    [
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("LA", (4, 2), (0, 51)), "PNG", {}, (204, 204, 204)),
        (Image.new("P", (4, 2)), "GIF", {"transparency": 0}, (255, 255, 255)),
        (Image.new("L", (4, 2), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("1", (4, 2), 1), "BMP", {}, (255, 255, 255)),
        (Image.new("CMYK", (4, 2), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.fromarray(np.full((2, 4), 0x4000, np.uint16)), "PNG", {}, (64, 64, 64)),
        (Image.fromarray(np.full((2, 4), 0x4000, ">u2")), "TIFF", {}, (64, 64, 64)),
        (Image.new("RGB", (4, 2), (1, 2, 3)), "WEBP", {"lossless": True}, (1, 2, 3)),
    ],
)
def test_a_file_is_seen_as_a_viewer_shows_it(image, form, options, shown):
    assert opened(image, form, **options).getpixel((1, 1)) == shown


def test_a_photo_is_turned_upright():
    photo, exif = Image.new("RGB", (32, 16)), Image.Exif()
    photo.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    upright = opened(photo, "JPEG", exif=exif)
    assert (upright.size, upright.getpixel((8, 4)), upright.getpixel((8, 28))) == ((16, 32), (255,) * 3, (0,) * 3)


def claiming(side):
    """A few bytes that say that they are a huge image."""
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT\0\0\0\0"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<image>q", images=["gone.png"]), "there is no image .*gone.png"),
        (chat("<image>q", images=["cut.png"]), "cut.png.* is damaged"),
        (chat("<image>q", images=["rows.jsonl"]), "is not an image"),
        (chat("<image>q", images=["large.png"]), "limit of 80,000,000 pixels"),
        (chat("<image>q", images=["huge.png"]), "limit of 80,000,000 pixels"),
        (chat("<image>q", images=["https://images.invalid/a.png"]), "web address.*download it"),
        (chat("q", image_url="https://images.invalid/a.png"), "--column_map image_url=unused"),
        (chat("<image>q", images=["data:image/png;base64,A"]), "not valid base64"),
        (chat("<image>q", images=[7]), "should be a path"),
        (chat("<image><image>q", images=["a.png"]), "2 places for images, and 1 image"),
        (chat("<image>q", images=["a.png", "b.png"]), "1 place for images, and 2 images"),
        (chat([{"type": "image"}]), "1 place for images, and 0 images"),
        (chat([{"type": "image", "image": "a.png"}], images=["a.png", "b.png"]), "1 place for images, and 3 images"),
        (chat("<image>q"), "<image> stands for an image that the row does not have"),
        (chat("<image_1>q", images=["a.png"]), "write <image>"),
        (chat("q", "<image>", images=["a.png"]), "only the user's"),
        (chat("<video>q", videos=["a.mp4"]), "sound and video"),
        (chat([{"type": "input_audio", "input_audio": {"data": "aGk="}}]), '"input_audio".*sound and video'),
        (chat("q", images=["a.wav"]), "is sound or video"),
    ],
)
def test_a_broken_row_is_named_and_can_be_skipped(row, message, prepare, folder):
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:50])
    for name, side in (("large.png", 9_000), ("huge.png", 60_000)):
        (folder / name).write_bytes(claiming(side))
    file = write_rows(folder / "rows.jsonl", [row, chat("<image>q", images=["a.png"])])
    with pytest.raises(InputError, match=f"rows.jsonl, line 1: .*{message}"):
        prepare(file)
    assert len(prepare(file, flags={"skip_bad_rows": True}).train) == 1


def test_no_cut_goes_through_an_image(prepare, folder):
    row = chat("<image>q", images=["a.png", "b.png"])
    row["messages"] += chat("<image>q", "blue")["messages"]
    file = write_rows(folder / "rows.jsonl", [row])
    (whole,) = (data := prepare(file, completion_only_loss=False)).train
    token = vision_of(data.train).processor.image_token_id
    assert token not in whole["labels"] and token in whole["input_ids"]
    counts = set()
    for limit in range(60, len(whole["input_ids"]), 7):
        batch = batch_of(prepare(file, max_length=limit))
        tiles = int(batch["pixel_attention_mask"].flatten(2).any(2).sum())
        assert int((batch["input_ids"] == token).sum()) == 4 * tiles
        counts.add(tiles)
    assert len(counts) == 2
    with pytest.raises(InputError, match="cut an image off"):
        prepare(file, max_length=len(whole["input_ids"]) - 10, truncation_mode="keep_end")


def test_rows_that_differ_only_in_their_image_are_different_rows(prepare, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", colour_rows(tmp_path, 12))
    data = prepare(file, mixture=DatasetMixtureConfig(test_split_size=4), dataset_num_proc=2)
    assert (len(data.train), len(data.eval), len(data.trained_rows.digests())) == (8, 4, 8)


def test_a_pair_has_its_images_in_the_prompt(prepare, folder):
    pair = {"prompt": QUESTION, "chosen": "red", "rejected": "blue", "image": "a.png"}
    (row,) = prepare(write_rows(folder / "pairs.jsonl", [pair]), function=prepare_dpo).train
    (same,) = prepare(write_rows(folder / "rows.jsonl", [chat(QUESTION, image="a.png")])).train
    assert row["prompt_ids"] + row["chosen_ids"] == same["input_ids"][:-1]
    assert row["image_details"] == same["image_details"]


def test_an_image_that_changes_during_the_run_stops_it(prepare, folder):
    data = prepare(write_rows(folder / "rows.jsonl", [chat("q", image="a.png")]))
    paint(folder / "a.png", "green")
    with pytest.raises(RunError, match=r"a\.png.* has changed"):
        batch_of(data)


def test_embedded_images_are_not_kept_in_memory(prepare, folder):
    noise = np.random.default_rng(0).integers(0, 256, (60, 120, 120, 3), np.uint8)
    rows = []
    for pixels in noise:
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "BMP")
        rows.append(chat("q", image=f"data:image/bmp;base64,{base64.b64encode(buffer.getvalue()).decode()}"))
    peaks = []
    for count in (1, 30, 60):
        file = write_rows(folder / "rows.jsonl", rows[:count])
        tracemalloc.start()
        prepare(file)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < noise[30:].nbytes / 4


@pytest.mark.parametrize(("kind", "most"), [("idefics3", 1279), ("qwen3_vl", 200), ("gemma4", 1600)])
def test_max_pixels_bounds_any_image_and_is_saved(kind, most, models, tmp_path):
    def pixels(vision):
        images = [Image.new("RGB", size, "red") for size in ((300, 300), (400, 90), (5, 7))]
        values = [vision.inputs(torch.zeros(1, 1), [[image]])["pixel_values"].numel() for image in images]
        return max(values) // 3 // vision.settings.get("temporal_patch_size", 1)

    vision = Vision.load(models(kind))
    assert pixels(vision) > most
    vision.limit_pixels(most)
    assert pixels(vision) <= most
    AutoTokenizer.from_pretrained(models(kind)).save_pretrained(tmp_path)
    vision.save(tmp_path)
    assert Vision.load(tmp_path).settings == vision.settings


@pytest.mark.parametrize(("kind", "fewest"), [("idefics3", 256), ("gemma3", 64)])
def test_max_pixels_below_what_a_model_can_take_is_refused(kind, fewest, models):
    with pytest.raises(InputError, match=f"--max_pixels {fewest} or more"):
        Vision.load(models(kind)).limit_pixels(fewest - 1)


def test_a_processor_that_lacks_a_package_names_the_extra(models):
    if "mistral3" in FAMILIES:
        pytest.skip("torchvision is installed")
    with pytest.raises(InputError, match=r"chunk-trl\[images\].*install torchvision"):
        Vision.load(models("mistral3"))


def test_inspect_shows_each_images_size_and_tokens(models, folder):
    file = write_rows(folder / "rows.jsonl", [chat("q", images=["a.png", "b.png"])])
    seen = inspect_data(model_name_or_path=models("qwen3_vl"), dataset_name=file)
    assert "(image 1: 24 by 16 pixels, 24 tokens)\n(image 2: 12 by 30 pixels, 24 tokens)" in str(seen)
    assert "<|image_pad|>(x24)" in str(seen) and "a.png" not in json.dumps(seen.examples) and seen.images == 2


def test_a_text_model_refuses_a_row_that_needs_its_image(folder):
    file = write_rows(folder / "rows.jsonl", [chat("<image>q", images=["a.png"])])
    with pytest.raises(InputError, match="a model that takes them"):
        inspect_data(model_name_or_path=save_tiny(folder / "model"), dataset_name=file)
