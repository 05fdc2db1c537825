"""Exports on S3, through s3fs and moto's server on the loopback interface."""

import uuid
from dataclasses import replace

import fsspec
import pytest
import torch
from scored_sets import make_result, replace_info

from lightning_mcdu import load_history, load_result
from lightning_mcdu.reporting.maps import MapStore

s3fs = pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")


@pytest.fixture(scope="module")
def options():
    """Start the server, and direct every ``s3://`` URL to it. With explicit credentials, none are looked up."""
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "key": "test",
        "secret": "test",
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setitem(fsspec.config.conf, "s3", options)
        yield options
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def other_client(options):
    """A client with its own connection and no listing cache, as in another process."""
    return s3fs.S3FileSystem(**options, skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def bucket(other_client):
    name = uuid.uuid4().hex
    other_client.mkdir(name)
    return name


def upload_export(client, result, path, local_directory):
    result.save(local_directory)
    for file in local_directory.iterdir():
        client.pipe_file(f"{path}/{file.name}", file.read_bytes())


def test_another_process_s_export_is_read_and_never_replaced(bucket, other_client, tmp_path):
    first, second, third = (replace_info(make_result(size=size), epoch=0, step=size) for size in (10, 20, 30))
    directory = f"s3://{bucket}/run/val"
    first.save(f"{directory}/epoch=0-step=10")
    assert load_history(directory).steps.tolist() == [10]

    upload_export(other_client, second, f"{directory}/epoch=0-step=20", tmp_path / "second")
    assert load_history(directory).steps.tolist() == [10, 20]

    upload_export(other_client, third, f"{directory}/epoch=0-step=30", tmp_path / "third")
    assert first.save(f"{directory}/epoch=0-step=30") == f"{directory}/epoch=0-step=30-v1"
    assert load_result(f"{directory}/epoch=0-step=30") == third


def test_a_listing_of_the_user_hides_no_export(bucket, other_client, tmp_path):
    other_client.pipe_file(f"{bucket}/export/notes.txt", b"")
    fsspec.filesystem("s3").ls(f"{bucket}/export")
    upload_export(other_client, make_result(), f"{bucket}/export", tmp_path / "export")
    assert load_result(f"s3://{bucket}/export") == make_result()


def test_maps_round_trip(bucket):
    result = replace(make_result("segmentation"), maps={3: {"pred": torch.ones(5, 6)}})
    assert load_result(result.save(f"s3://{bucket}/export")) == result


@pytest.mark.parametrize("path", ["", "/run/val"])
def test_no_bucket_is_created(path, other_client):
    name = uuid.uuid4().hex
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        make_result().save(f"s3://{name}{path}")
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        MapStore(f"s3://{name}{path}").write(torch.tensor([0]), {"pred": torch.ones(1, 2)})
    assert name not in other_client.ls("")
