//! Trees that promise more than their parents have, as HTB lets a script do.

use super::Notes;
use super::draft::{ClassDraft, SectionDraft};

pub fn allow(section: &mut SectionDraft, notes: &mut Notes) {
    if section.has_classes() && exceed(&section.classes, section.rate, section.rate) {
        section.oversubscribe = true;
        notes.add(format!(
            "{}: classes were promised more than their parent has, and could exceed it when all were busy; \
             `oversubscribe` now holds them to it, in proportion",
            section.direction
        ));
    }
}

fn exceed(siblings: &[ClassDraft], rate: u64, ceil: u64) -> bool {
    let sharing = || siblings.iter().filter(|class| !class.separate);
    sharing().map(|class| class.rate).sum::<u64>() > rate
        || sharing().any(|class| class.ceil > ceil)
        || siblings.iter().any(|class| exceed(&class.children, class.rate, class.ceil))
}
