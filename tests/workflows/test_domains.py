import pytest

from multicourse import InputError, RobustSettings
from multicourse.workflows.domains import read_domains, read_sources
from tests.finetune.toys import read, write_rows
from tests.support import ROOT

ROBUSTQA = ROOT.parent / "shared/data/robustqa"


def write_passages(path, numbers, question="Where?"):
    rows = [
        {"question": question, "context": f"Town {number} is near Oslo.", "answers": ["Oslo"]} for number in numbers
    ]
    return write_rows(path, rows)


def towns(questions):
    return {int(question.texts[1].split()[1]) for question in questions}


@pytest.fixture
def settings(tmp_path):
    train = write_passages(tmp_path / "north.jsonl", range(12))
    test = write_passages(tmp_path / "test.jsonl", range(9, 15), "Near what?")
    return RobustSettings(model="unused", train=train, test=test)


def test_no_passage_that_reports_or_chooses_is_trained_on(settings, tmp_path):
    (domain,) = read_domains(settings)
    assert (towns([*domain.fitting, *domain.choosing]), domain.left_out) == (set(range(9)), 3)
    assert towns(domain.test) == set(range(9, 15))

    files = [
        write_passages(tmp_path / "leaky.jsonl", range(20), "What?"),
        write_passages(tmp_path / "clean.jsonl", [30]),
    ]
    settings = settings.replace(sources=files, first_stage="plain")
    leaky, clean = read_sources(settings, [domain])
    wanted = towns(domain.fitting) | set(range(15, 20))
    assert (towns(read(leaky.training_file(tmp_path / "copies", settings))[1]), leaky.left_out) == (wanted, 9)
    assert clean.training_file(tmp_path / "copies", settings) == files[1]


def test_a_first_stage_that_mixes_domains_trains_on_none_of_their_scored_passages(settings, tmp_path):
    train = [*settings.train, write_passages(tmp_path / "south.jsonl", [*range(9), *range(13, 25)])]
    test = [*settings.test, write_passages(tmp_path / "other.jsonl", [40])]
    domains = read_domains(settings.replace(train=train, test=test, mix_in=True, first_stage="plain"))
    trained = set().union(*(towns(domain.fitting) for domain in domains))
    assert trained
    assert trained.isdisjoint(set().union(*(towns([*domain.choosing, *domain.test]) for domain in domains)))


def test_a_training_file_with_only_scored_passages_is_refused(settings, tmp_path):
    with pytest.raises(InputError, match="Every passage"):
        read_domains(settings.replace(train=write_passages(tmp_path / "same.jsonl", range(10, 14))))


def test_a_readme_in_a_folder_of_domains_is_no_domain(settings, tmp_path):
    for folder, numbers in (("train", range(12)), ("test", range(12, 15))):
        (tmp_path / folder).mkdir()
        write_passages(tmp_path / folder / "north.jsonl", numbers)
    (tmp_path / "train/README.md").write_text("Questions about towns.")
    domains = read_domains(settings.replace(train=tmp_path / "train", test=tmp_path / "test"))
    assert [domain.name for domain in domains] == ["north"]


@pytest.mark.skipif(not ROBUSTQA.is_dir(), reason="needs RobustQA")
def test_robustqa_stays_as_published():
    train, test = (ROBUSTQA / f"oodomain_{part}/relation_extraction" for part in ("train", "val"))
    (domain,) = read_domains(RobustSettings(model="unused", train=train, test=test))
    assert (len(domain.fitting) + len(domain.choosing), domain.shared_passages, domain.left_out) == (127, 4, 0)
