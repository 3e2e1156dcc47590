"""Messages in each interface's syntax, and the redaction of secrets."""

import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from urbanchunks import UserError
from urbanchunks.errors import Interruption
from urbanchunks.messages import Option, build_message
from urbanchunks.notes import capture_notes, log_note
from urbanchunks.public_api import redact_exceptions
from urbanchunks.redaction import redact


@redact_exceptions
def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("option", "flag_text", "keyword_text"),
    [
        (Option("max_iter"), "--max-iter", "`max_iter`"),
        (Option("force", True), "--force", "force=True"),
        (Option("nodata", 0), "--nodata 0", "nodata=0"),
        (Option("nodata", -9999.0), "--nodata -9999", "nodata=-9999.0"),
        (Option("k", "auto"), "-k auto", "k='auto'"),
        (Option("importance", {"red": 2}), "--importance red=2", "importance={'red': 2}"),
        (Option("truth", flag="--from"), "--from", "`truth`"),
    ],
)
def test_option_is_rendered_in_each_syntax(option, flag_text, keyword_text):
    message = build_message(t"Use {option}.")
    assert message.flag_text == f"Use {flag_text}."
    assert message.keyword_text == f"Use {keyword_text}."


def test_user_text_that_resembles_flag_is_unchanged():
    column, size = "a --force b", 1234.5
    assert set(build_message(t"No column {column!r} in {size:,.0f} rows")) == {
        "No column 'a --force b' in 1,234 rows"
    }


def test_nested_error_keeps_both_syntaxes_through_pickling():
    inner_error = UserError(t"Raise {Option('memory')}.")
    error = pickle.loads(pickle.dumps(Interruption(t"{inner_error.message} Then retry.")))
    assert str(error) == "Raise `memory`. Then retry."
    assert error.message.flag_text == "Raise --memory. Then retry."


def test_capture_notes_is_thread_local():
    def log_twice(text):
        with capture_notes() as notes:
            log_note(text)
            log_note(text)
        return [note.keyword_text for note in notes]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(log_twice, "abcd")) == [["a"], ["b"], ["c"], ["d"]]


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("at https://ann:pw@host/a.tif: no", "at https://***@host/a.tif: no"),
        ("sftp://ann:p@ss@host:22/a", "sftp://***@host:22/a"),
        ("sftp://ann:p/w?@host:22/a", "sftp://***@host:22/a"),
        ("'https://token@host:80/a?sig=a/b&se=1'.", "'https://***@host:80/a?sig=***&se=***'."),
        ("http://host/a.zarr?token=x#/features/0.0", "http://host/a.zarr?token=***#/features/0.0"),
        ("http://host/a?c2VjcmV0==", "http://host/a?***"),
        ("http://127.0.0.1:8787/a@2x.tif", "http://127.0.0.1:8787/a@2x.tif"),
        ("s3://city/tile?.tif, a@b.org, why?a=b", "s3://city/tile?.tif, a@b.org, why?a=b"),
    ],
)
def test_redact_masks_credentials_and_is_idempotent(text, redacted):
    assert redact(text) == redact(redact(text)) == redacted


@pytest.mark.parametrize("is_user_error", [True, False])
def test_redact_exceptions_removes_secrets_from_traceback(is_user_error):
    cause = RuntimeError("GET https://host/a?token=" + "hush" * 2)
    error = UserError("Cannot read it.") if is_user_error else cause
    error.__cause__ = cause if is_user_error else None
    with pytest.raises(UserError if is_user_error else OSError) as raised:
        raise_error(error)
    assert "hushhush" not in "".join(traceback.format_exception(raised.value))
