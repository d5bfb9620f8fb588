"""Uses S3 and STS through boto3, and prints a line for each step.

Usage: aws_client.py URL STEP...
"""

import hashlib
import io
import os
import sys
import urllib.error
import urllib.request
from typing import Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import ClientError

URL = sys.argv[1]
KEY = "a b/ü+x=y&z/(1)%.txt"


def client(service: str = "s3", region: str = "us-east-1", **options: object) -> Any:
    config = Config(retries={"total_max_attempts": 1}, signature_version="s3v4", **options)
    config = config if service == "s3" else Config(retries={"total_max_attempts": 1})
    return boto3.client(service, endpoint_url=URL, region_name=region, config=config)


def round_trip(s3: Any, data: bytes, **options: object) -> None:
    s3.upload_fileobj(io.BytesIO(data), "lab", KEY, **options)
    back = s3.get_object(Bucket="lab", Key=KEY)["Body"].read()
    assert hashlib.sha256(back).digest() == hashlib.sha256(data).digest()


def objects() -> None:
    s3 = client()
    s3.create_bucket(Bucket="lab")
    round_trip(s3, b"small")
    round_trip(client(s3={"payload_signing_enabled": True}), b"hashed")
    round_trip(s3, os.urandom(12 << 20))
    listed = s3.list_objects_v2(Bucket="lab", Prefix="a b/ü+")
    assert [it["Key"] for it in listed["Contents"]] == [KEY]
    s3.delete_objects(Bucket="lab", Delete={"Objects": [{"Key": KEY}]})


def large() -> None:
    """One request, larger than any that the gateway holds."""
    round_trip(client(), bytes(70 << 20), Config=TransferConfig(multipart_threshold=1 << 30))


def store_key() -> None:
    metadata = {"key": os.environ["AWS_SECRET_ACCESS_KEY"]}
    client().put_object(Bucket="lab", Key="leak", Body=b"", Metadata=metadata)


def presigned() -> None:
    url = client().generate_presigned_url("get_object", {"Bucket": "lab", "Key": "leak"})
    urllib.request.urlopen(url)


def assume() -> None:
    role = "arn:aws:iam::000000000000:role/lab"
    given = client("sts").assume_role(RoleArn=role, RoleSessionName="lab")["Credentials"]
    print(given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"])


def buckets() -> None:
    client().list_buckets()


def elsewhere() -> None:
    client(region="eu-west-1").list_buckets()


def stranger() -> None:
    keys = {"aws_access_key_id": "AKIASTRANGER", "aws_secret_access_key": "strange"}
    boto3.client("s3", endpoint_url=URL, region_name="us-east-1", **keys).list_buckets()


for step in sys.argv[2:]:
    try:
        globals()[step]()
        print(f"{step}: done")
    except ClientError as error:
        print(f"{step}: {error}")
    except urllib.error.HTTPError as error:
        print(f"{step}: {error.read().decode().strip()}")
