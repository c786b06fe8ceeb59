//! Diff, in-place change and rollback: what docs/guarantees.md promises.

mod random_pairs;
