"""A single server's HTTP tests, as they are, against two replicas."""

import pytest

from service.settings import DEFAULT_EMBEDDING_MODEL
from tests.service import test_citations, test_http, test_openai, test_safety, test_search
from tests.service import test_sources as sources
from tests.service.test_openai import stock, tokenizer  # noqa: F401
from tests.service.test_sources import docs  # noqa: F401
from tests.support.clusters import cluster
from tests.support.rig import DOCUMENTS
from tests.support.servers import api_of, store

pytestmark = pytest.mark.slow

for module in (test_http, test_openai):
    globals().update({name: test for name, test in vars(module).items() if name.startswith("test_")})
test_meaning = test_search.test_search_goes_by_stems_and_by_meaning
test_filters = test_search.test_a_filter_applies_before_top_k
test_sources = test_search.test_retrieved_passages_are_numbered_hits_and_come_back_as_sources
test_cited = test_citations.test_a_chat_answer_cites_each_sentence_whole_and_streamed
test_pasted = test_citations.test_a_pasted_document_is_named_only_if_its_collection_is
test_uploads = test_search.test_an_upload_can_be_a_job
test_clashing_uploads = sources.test_an_upload_takes_no_other_files_ids_and_its_ways_out_work
test_raced_sync = sources.test_the_store_refuses_what_another_writer_has_taken_since_a_sync_looked
test_other_origins = test_safety.test_a_page_from_another_origin_cannot_use_a_keyless_server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def client(backends, llama, folder):
    arguments = ["--dtype", "float32", "--served-model-name", "tiny", "--no-learn", *test_http.LIMITS]
    arguments += ["--embedding-model", DEFAULT_EMBEDDING_MODEL]
    with cluster(backends, llama, folder, *arguments, "--allowed-host", "Rag.Test") as client:
        store(client, DOCUMENTS).raise_for_status()
        test_search.fill(client)
        test_citations.fill(client)
        yield client


@pytest.fixture(scope="module")
def api(client):
    with api_of(client) as api:
        yield api


@pytest.fixture(scope="module")
def keyless(client):
    return client


@pytest.fixture(scope="module")
def server(client):
    return client
