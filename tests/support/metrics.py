"""A daemon's metrics, by name and labels."""

from prometheus_client.parser import text_string_to_metric_families


def scrape(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        (sample.name.removeprefix("turnkeep_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
