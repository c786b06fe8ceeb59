//! Every kind of queue, every scheduler and every link layer, judged by `tc` and by packets.

mod bounds;
mod defaults;
mod leaves;
mod leftovers;
mod link_layers;
mod schedulers;

/// The lines of two listings that the other lacks, which must be none.
#[track_caller]
fn assert_same_lines(what: &str, ours: &str, theirs: &str) {
    let only_in = |text: &str, other: &str| {
        text.lines().filter(|line| !other.lines().any(|known| known == *line)).collect::<Vec<_>>().join("\n")
    };
    let (extra, lacking) = (only_in(ours, theirs), only_in(theirs, ours));
    assert!(!ours.is_empty() && extra.is_empty() && lacking.is_empty(), "{what}\nqosctl:\n{extra}\ntc:\n{lacking}");
}
