"""A topic model as BERTopic builds one: sentence embeddings, UMAP, then HDBSCAN."""

import importlib
import inspect

import numpy as np
import pytest
from sklearn.cluster import HDBSCAN
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.neighbors import KNeighborsClassifier
from umap_data import agreement

from torch_knn import UMAP

# Each is a topic, and its functions' summaries are the documents.
MODULES = (
    "os", "math", "matplotlib.pyplot", "scipy.signal", "scipy.stats", "scipy.linalg",
    "sklearn.datasets", "numpy.strings",
)  # fmt: skip
BERTOPIC = {"n_neighbors": 15, "n_components": 5, "min_dist": 0.0, "metric": "cosine"}


@pytest.fixture(scope="module")
def corpus():
    topics = {
        inspect.getdoc(member).partition("\n\n")[0]: topic
        for topic, name in enumerate(MODULES)
        for _, member in inspect.getmembers(importlib.import_module(name), callable)
        if inspect.getdoc(member)
    }
    return list(topics), np.array(list(topics.values()))


@pytest.fixture(scope="module")
def embeddings(corpus):
    encoder = pytest.importorskip("sentence_transformers").SentenceTransformer
    try:
        model = encoder("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    return model.encode(corpus[0])


def test_topics_are_found_as_with_umap_learn(device, corpus, embeddings):
    peer = pytest.importorskip("umap.umap_").UMAP

    def scores(kind, **options):
        results = []
        for seed in range(3):
            layout = kind(**BERTOPIC, random_state=seed, **options).fit_transform(embeddings)
            found = HDBSCAN(min_cluster_size=20, copy=True).fit_predict(layout)
            results.append(
                [agreement(layout, corpus[1]), adjusted_mutual_info_score(corpus[1], found)]
            )
        return np.mean(results, 0)

    neighbors, clusters = scores(UMAP, device=device)
    assert neighbors > scores(peer, n_jobs=1)[0] - 0.01
    # One cluster more or less moves this by 0.03. Over ten seeds it is 0.66, and umap-learn's 0.69.
    assert clusters > 0.6


@pytest.mark.parametrize("features", ["embeddings", "tf-idf"])
def test_new_documents_land_in_their_topics(device, corpus, features, request):
    texts, topics = corpus
    if features == "tf-idf":
        rows = TfidfVectorizer().fit_transform(texts)
    else:
        rows = request.getfixturevalue(features)
    is_new = np.arange(len(texts)) % 5 == 0
    model = UMAP(**BERTOPIC, random_state=0, device=device).fit(rows[~is_new])

    def accuracy(old, new, **options):
        return KNeighborsClassifier(**options).fit(old, topics[~is_new]).score(new, topics[is_new])

    unreduced = accuracy(rows[~is_new], rows[is_new], metric="cosine")
    assert accuracy(model.embedding_, model.transform(rows[is_new])) > unreduced - 0.08
