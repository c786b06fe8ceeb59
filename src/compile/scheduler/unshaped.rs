//! `scheduler: none`: a queue with no shaper above it.

use super::{Design, Sharing};
use crate::model::names::Slot;
use crate::policy::Grammar;

pub static DESIGN: Design = Design {
    grammar: Grammar { section_keys: &["qdisc"], shapes: false, ..Grammar::PLAIN },
    sharing: Sharing::Unshaped,
    kinds: &[],
    slot: Slot::Unshaped,
    needs_catch_all: false,
    counts_arrivals: false,
    build: |context, problems| context.only_queue(context.handle(), problems),
};
