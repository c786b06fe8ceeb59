//! Trees that promise more than their parents have, as HTB lets a script do.

use super::Notes;
use super::draft::{ClassDraft, SectionDraft};

pub fn allow(section: &mut SectionDraft, notes: &mut Notes) {
    let inner = section.all().into_iter().map(|class| (class.rate, class.ceil, &class.children));
    let mut parents = inner.chain([(section.rate, section.rate, &section.classes)]);
    let is_oversold = parents.any(|(rate, ceil, children)| {
        let children = || children.iter().filter(|child: &&ClassDraft| !child.separate);
        children().map(|child| child.rate).sum::<u64>() > rate || children().any(|child| child.ceil > ceil)
    });
    if is_oversold && section.has_classes() {
        section.oversubscribe = true;
        notes.add(format!(
            "{}: classes were promised more than their parent has, and could exceed it when all were busy; \
             `oversubscribe` now holds them to it, in proportion",
            section.direction
        ));
    }
}
