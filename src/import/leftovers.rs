//! Recognises the classes that `rate: 0` made, which the kernel holds with some small rate.

use super::draft::{ClassDraft, SectionDraft};
use crate::compile::scheduler::{hfsc, htb};
use crate::model::Shape;

pub fn recognise(section: &mut SectionDraft) {
    if section.is_ours {
        among(&mut section.classes, share(section.link_shape), 1);
    }
}

/// HFSC's, in bytes a second; else zero.
fn share(shape: Option<Shape>) -> u64 {
    if let Some(Shape::Hfsc { link_share: Some(curve), .. }) = shape { curve.m2.into() } else { 0 }
}

/// Each of `siblings` stands for `copies` classes.
fn among(siblings: &mut [ClassDraft], parent_share: u64, copies: u64) {
    let shares = || siblings.iter().filter(|class| !class.separate).map(|class| share(class.shape));
    let least = shares().min().unwrap_or(0);
    let others = shares().filter(|share| *share > least).sum();
    // An only child with all of its parent's share is as well described by a rate.
    let is_least_left_over =
        least == hfsc::leftover_share(others, parent_share) && shares().count() as u64 * copies > 1;
    for class in siblings {
        let is_left_over = match class.shape {
            Some(Shape::Htb(class)) => htb::has_no_guarantee(&class),
            Some(Shape::Hfsc { .. }) => is_least_left_over && has_only_share(class, least),
            _ => false,
        };
        if is_left_over && !class.separate {
            clear(class);
        } else {
            among(&mut class.children, share(class.shape), class.hosts.as_ref().map_or(1, |hosts| hosts.count));
        }
    }
}

fn has_only_share(class: &ClassDraft, only: u64) -> bool {
    matches!(class.shape, Some(Shape::Hfsc { real_time: None, .. }))
        && share(class.shape) == only
        && class.children.iter().all(|child| has_only_share(child, only))
}

fn clear(class: &mut ClassDraft) {
    class.rate = 0;
    class.children.iter_mut().for_each(clear);
}
