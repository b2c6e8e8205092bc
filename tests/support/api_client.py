"""A client of `mfi serve`, and result records to produce to its topic."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

from tests.support.workers import wait_until


class Client:
    def __init__(self, address, close=None):
        self.address = address
        self.port = urlsplit(address).port
        self.close = close

    def request(self, path, headers=None, method="GET", body=None):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def request_json(self, endpoint, **query):
        """Returns the HTTP status and the JSON body of `/api/<endpoint>`."""
        status, body = self.request(f"/api/{endpoint}?{urlencode(query, doseq=True)}")
        return status, json.loads(body)

    def get(self, endpoint, **query):
        """Returns the JSON body of `/api/<endpoint>`, and asserts status 200."""
        status, body = self.request_json(endpoint, **query)
        assert status == 200, body
        return body

    def wait_for_sequence(self, sequence, **query):
        """Returns the body of `/api/itemsets`, once its result has `sequence`."""

        def get_if_current():
            body = self.request_json("itemsets", **query)[1]
            return body.get("sequence") == sequence and body

        return wait_until(get_if_current, f"result {sequence}")


def build_result_record(sequence, item_lists=(("a", "b"),), key=None, **overrides):
    """Returns the arguments of `produce` for a result, or for one part of it."""
    result = {
        "version": 1,
        "kind": "window",
        "target": "maximal",
        "key": key,
        "sequence": sequence,
        "part": 1,
        "parts": 1,
        "min_count": 2,
        "window": {"baskets": 100},
        "itemsets": [{"items": items, "count": 10, "support": 0.1} for items in item_lists],
    }
    return {"key": key or "group", "value": json.dumps(result | overrides)}
