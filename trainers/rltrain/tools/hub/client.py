"""`huggingface_hub`, with its errors put in a user's terms. It finds the token and the address by itself."""

import contextlib
from collections.abc import Iterator

from rltrain.errors import RltrainError, UserError, first_line, how_to_install

try:
    import huggingface_hub
    from huggingface_hub import errors
except ImportError as error:
    raise UserError(f"push and pull need huggingface-hub. {how_to_install('hub')}") from error

_LOG_IN = "Log in with 'hf auth login', or set HF_TOKEN"


@contextlib.contextmanager
def hub_for(repo_id: str) -> Iterator[huggingface_hub.HfApi]:
    try:
        huggingface_hub.utils.validate_repo_id(repo_id)
    except errors.HFValidationError as error:
        raise UserError(f"'{repo_id}' cannot name a model on the Hub. Write it as user/name.") from error
    try:
        yield huggingface_hub.HfApi(library_name="rltrain")
    except RltrainError:
        raise
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repo_id} has no such revision. Give a branch, a tag or a commit.") from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(f"The Hub has no model {repo_id} that you may see. Check the name. {_LOG_IN}.") from error
    except Exception as error:  # its HTTP library, and with it the kinds of error, differ from release to release
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise UserError(f"The Hub refuses you {repo_id}. {_LOG_IN}. To push, it must allow writing.") from error
        raise RltrainError(f"The transfer of {repo_id} has failed: {first_line(error).rstrip('.')}.") from error
