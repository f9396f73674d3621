"""The images that a model is sent."""

import base64
import io
import random
import struct
import zlib

import pytest
from PIL import Image

from agent.scripted import MODEL, calls, says
from toolweave._agent import images
from toolweave.agent import ChatModel


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def noise(width, height):
    return Image.frombytes("RGB", (width, height), random.Random(1).randbytes(width * height * 3))


def claiming(side):
    """A PNG of a few bytes whose header gives it this size."""
    png = bytearray(base64.b64decode(encoded(Image.new("1", (1, 1)))))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return base64.b64encode(png).decode()


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def parts_sent(service):
    """The last request's text, and the URLs of its images."""
    contents = [message["content"] or "" for message in service.seen[-1].body["messages"][1:]]
    parts = [part for one in contents for part in ([{"text": one}] if isinstance(one, str) else one)]
    urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
    return "\n".join(part["text"] for part in parts if "text" in part), urls


@pytest.fixture
def show(new_agent, session, service):
    async def send(*data, **options):
        blocks = [{"type": "image", "data": one, "mimeType": "image/png"} for one in data]
        await session.add_message({"role": "user", "content": blocks})
        service.will_answer(says("Seen"))
        assert (await new_agent(model=ChatModel(MODEL, context_window=10**6, **options)).run()).text == "Seen"
        return parts_sent(service)

    return send


async def test_each_model_gets_its_own_size_the_same_each_time_and_the_session_keeps_the_original(
    new_agent, service, session
):
    data = encoded(Image.linear_gradient("L").resize((4000, 1000)))
    service.will_answer(calls(f'image({{type: "image", data: "{data}", mimeType: "image/png"}})'), says("Seen"))
    await new_agent(model=ChatModel(MODEL, context_window=10**6)).run("Go")
    text, [first] = parts_sent(service)
    assert opened(first).size == (2000, 500) and "shown at 2000x500 pixels, and is really 4000x1000" in text
    await new_agent(model=ChatModel(MODEL, max_image_side=100)).run("Again")
    assert opened(parts_sent(service)[1][0]).size == (100, 25)
    images._cache.clear()
    await new_agent().run("Again")
    assert parts_sent(service)[1] == [first]
    assert next(m for m in await session.context() if m["role"] == "toolResult")["content"][1]["data"] == data


async def test_one_that_fits_is_sent_as_it_is_under_its_real_type(show):
    data = encoded(noise(50, 50), "JPEG")
    assert await show(data) == ("", [f"data:image/jpeg;base64,{data}"])


async def test_one_with_too_many_bytes_is_made_to_fit(show):
    _, [url] = await show(encoded(noise(600, 600)), max_image_bytes=50_000)
    assert 25_000 < len(url.partition(",")[2]) <= 50_000


async def test_colours_and_direction_survive(show):
    exif = Image.Exif()
    exif[274] = 6
    red, blue = Image.new("RGB", (40, 20), "red"), Image.new("RGB", (40, 20), "blue")
    text, urls = await show(
        encoded(red, "JPEG", exif=exif),
        encoded(red.convert("CMYK"), "JPEG"),
        encoded(Image.new("I;16", (40, 20), 128 * 256)),
        encoded(Image.new("RGBA", (40, 20), (0, 0, 0, 0)), "WEBP"),
        encoded(blue, "GIF", save_all=True, append_images=[red]),
        max_image_side=20,
    )
    assert [opened(url).size for url in urls] == [(10, 20), *[(20, 10)] * 4]
    colours = [tuple(round(value / 128) for value in opened(url).convert("RGBA").getpixel((5, 5))) for url in urls]
    assert colours == [(2, 0, 0, 2), (2, 0, 0, 2), (1, 1, 1, 2), (0, 0, 0, 0), (0, 0, 2, 2)]
    assert text.endswith("It shows only its first frame]") and "[Image 5 of 5 " in text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (claiming(8001), "more than 64,000,000 pixels"),
        (claiming(100_000), "more than 64,000,000 pixels"),
        (encoded(noise(50, 50))[:2000], "damaged"),
        (encoded(noise(5, 5), "TIFF"), "no PNG, JPEG, GIF or WebP"),
        ("not base64!", "damaged"),
        (encoded(Image.new("1", (1, 70_000))), "65,535 on a side"),
    ],
    ids=range(6),
)
async def test_a_bad_one_is_refused_and_the_conversation_goes_on(show, data, cause):
    text, urls = await show(data)
    assert cause in text and not urls


async def test_a_model_without_vision_is_told_what_it_cannot_see(show):
    told = "[The image is not shown, since this model cannot see images. It is 50x40 pixels]"
    assert await show(encoded(noise(50, 40)), takes_images=False) == (told, [])


async def test_a_request_has_room_only_for_the_newest(show):
    text, urls = await show(*(encoded(noise(width, 1)) for width in range(1, 102)))
    assert [opened(url).width for url in urls] == list(range(52, 102)) and text.count("no longer shown") == 51
    # The next one changes nothing before it.
    assert (await show(encoded(noise(102, 1))))[1][:-1] == urls


async def test_damaged_metadata_does_no_harm(show):
    assert len((await show(encoded(noise(5, 5), exif=b"no EXIF"), encoded(noise(5, 5), "WEBP", exif=b"none")))[1]) == 2
