"""The consumer loops that the worker is compared with, and the producer that feeds both."""

import gc
import json
import time
from collections import deque

import fim
from confluent_kafka import Consumer, Producer, TopicPartition

PARTITION_COUNT = 4
BASELINE_OUTPUT_TOPIC = "peer-output"
_RECORDS_PER_RUN = 500


def create_consumer(brokers, topic):
    config = {
        "bootstrap.servers": brokers,
        "group.id": "peer",
        "enable.auto.commit": False,
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 100,
    }
    consumer = Consumer(config)
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(PARTITION_COUNT)])
    return consumer


def run_consume_loop(brokers, topic, message_count):
    """Returns the messages per second of `consume` alone, timed from the first message."""
    gc.disable()
    consumer = create_consumer(brokers, topic)
    consumed_count = len(consumer.consume(1, 30))
    start_time = time.perf_counter()
    while consumed_count < message_count:
        consumed_count += len(consumer.consume(min(5000, message_count - consumed_count), 1))
    return message_count / (time.perf_counter() - start_time)


def run_pyfim_loop(
    brokers, topic, message_count, size, slide, threshold, algorithm, warmup_count=0
):
    """Returns the messages per second of a loop of json, a deque, pyfim and `produce`.

    The loop neither merges partitions nor survives a restart. `threshold` is a count, or a
    support if below 1. The first `warmup_count` messages are neither mined nor timed.
    """
    gc.disable()
    consumer = create_consumer(brokers, topic)
    window = deque(maxlen=size)
    producer = Producer(
        {"bootstrap.servers": brokers, "message.max.bytes": 1 << 24, "compression.type": "lz4"}
    )
    messages = consumer.consume(1, 30)
    consumed_count = 0
    start_time = time.perf_counter()
    while messages:
        for message in messages:
            window.append(json.loads(message.value()))
            consumed_count += 1
            if consumed_count == warmup_count:
                start_time = time.perf_counter()
            elif consumed_count % slide == 0 and consumed_count > warmup_count:
                support = -threshold if threshold >= 1 else threshold * 100
                result = getattr(fim, algorithm)(window, target="m", supp=support)
                itemsets = [{"items": items, "count": count} for items, count in result]
                producer.produce(BASELINE_OUTPUT_TOPIC, json.dumps({"itemsets": itemsets}))
                producer.poll(0)
        remaining_count = message_count - consumed_count
        messages = consumer.consume(min(5000, remaining_count), 5) if remaining_count > 0 else []
    producer.flush()
    return (consumed_count - warmup_count) / (time.perf_counter() - start_time)


def send_values(brokers, topic, values, messages_per_second=None):
    """Produces runs of `values` to the partitions in round-robin order, at a rate if given."""
    producer = Producer({"bootstrap.servers": brokers, "compression.type": "lz4", "linger.ms": 5})
    produce = producer.produce
    start_time = time.perf_counter()
    for run_index, start in enumerate(range(0, len(values), _RECORDS_PER_RUN)):
        while len(producer) > 90_000:
            producer.poll(0.005)
        for value in values[start : start + _RECORDS_PER_RUN]:
            produce(topic, value, None, run_index % PARTITION_COUNT)
        producer.poll(0)
        if messages_per_second:
            time.sleep(max(0, start_time + start / messages_per_second - time.perf_counter()))
    producer.flush()
