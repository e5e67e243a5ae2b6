import huggingface_hub
import pytest

from tritonkern.model.hub import locate

FILES = [
    "README.md",
    "M-Q4_K_M.gguf",
    "M-IQ4_XS.gguf",
    "M-F16.gguf",
    "M-BF16.gguf",
    "mmproj-F16.gguf",
    "M-Q6_K.gguf",
    "M-UD-Q6_K.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
]


@pytest.fixture
def downloads(monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: FILES)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, file: asked.append(file) or f"{repo}/{file}")
    return asked


@pytest.mark.parametrize(
    ("wanted", "files"),
    [
        ("q4_k_m", FILES[1:2]),
        ("F16", FILES[3:4]),
        ("M-Q6_K.gguf", FILES[6:7]),
        ("Q8_0", FILES[:7:-1]),
        (FILES[9], FILES[:7:-1]),
    ],
)
def test_a_quant_or_a_file_names_all_its_parts(wanted, files, downloads):
    assert str(locate(f"owner/repo:{wanted}")) == f"owner/repo/{files[0]}"
    assert downloads == files


@pytest.mark.parametrize(
    ("wanted", "message"), [("Q6_K", "2 models .* M-Q6_K.gguf, M-UD"), ("Q2_K", "0 models .*BF16")]
)
def test_no_or_several_matches_list_the_choices(wanted, message, downloads):
    with pytest.raises(ValueError, match=message):
        locate(f"owner/repo:{wanted}")
    assert not downloads


def test_local_paths_are_never_looked_up(tmp_path, monkeypatch, downloads):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    (tmp_path / "owner/repo:F16").touch()
    assert [str(locate(name)) for name in ("owner/repo:F16", "owner/absent.gguf")] == [
        "owner/repo:F16",
        "owner/absent.gguf",
    ]
    assert not downloads


def test_a_downloaded_model_opens_with_no_network(tmp_path, monkeypatch):
    def unreachable(repo):
        raise ConnectionError("no route\nto the hub")

    def snapshot(repo, local_files_only):
        if repo != "owner/repo":
            raise FileNotFoundError
        return tmp_path

    (tmp_path / FILES[1]).touch()
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    assert locate("owner/repo:Q4_K_M") == tmp_path / FILES[1]
    with pytest.raises(ValueError, match=r"cannot list owner/other on Hugging Face: no route$"):
        locate("owner/other:Q4_K_M")
