from hypothesis import given
from hypothesis import strategies as st

from otel_torch._common.stack_tree import WAITING, Frame, as_text, from_text

ROOTS = st.sampled_from(["data", "my span: 2", "load:3 x"]).map(Frame)
FRAMES = st.builds(
    Frame,
    st.sampled_from(["decode", "<lambda>", "größe"]),
    st.integers(1, 3),
    st.sampled_from(["/job/a.py", "/my job/b:1 c.py", r"C:\job\d.py"]),
)
STACKS = st.builds(
    lambda root, frames, mark: (root, *frames, *mark),
    ROOTS,
    st.lists(FRAMES, max_size=4),
    st.sampled_from([(), (WAITING,)]),
)


@given(st.dictionaries(STACKS, st.integers(1, 10**6)))
def test_samples_come_back_as_they_were_written(times):
    assert dict(from_text(as_text(times))) == times
