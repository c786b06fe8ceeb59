//! The mark mask, and whether the classes' marks fit in it.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::reader::{Fields, Reader};
use super::{DEFAULT_MARK_MASK, Policy, Section};
use crate::diagnostic::{Code, Diagnostics, Span};
use crate::units::integer;

/// With the place where it is given.
pub fn mask(fields: Fields, sections: &[Section], reader: &mut Reader) -> (u32, Option<Span>) {
    let named: BTreeSet<u32> =
        sections.iter().flat_map(|section| &section.classes).filter_map(|class| Some(class.mark?.value)).collect();
    let named_bits = named.iter().fold(0, |bits, mark| bits | mark);
    let given = reader.optional(fields, "mark_mask", integer(1..=u32::MAX.into()));
    let mask = match given {
        Some(mask) => mask.value as u32,
        None if fields.has("mark_mask") => u32::MAX,
        None if named.is_empty() => DEFAULT_MARK_MASK,
        None => u32::from_ne_bytes(named_bits.to_ne_bytes().map(|byte| if byte == 0 { 0 } else { 0xff })),
    };

    for section in sections.iter().filter(|section| !section.mirrored) {
        let mut seen = HashMap::default();
        for (class, mark) in section.classes.iter().filter_map(|class| Some((class, class.mark?))) {
            if mark.value & !mask != 0 {
                let message = format!("the mark {0} ({0:#x}) has bits outside `mark_mask` {mask:#x}", mark.value);
                let fix = format!("choose a mark inside the mask, or write `mark_mask: {:#x}`", mask | named_bits);
                reader.problems.error(Code::MarkOutsideMask, mark.span, message, fix);
            }
            if let Some((other, span)) = seen.insert(mark.value, (&class.name, mark.span)) {
                let message = format!("`{}` and `{other}` have the same mark, {}", class.name, mark.value);
                reader
                    .problems
                    .error(Code::DuplicateMark, mark.span, message, "give each class its own")
                    .see(span, "first here");
            }
        }
    }
    (mask, given.map(|given| given.span))
}

impl Policy {
    /// For a section whose classes travel as marks, beside the `named` ones of all sections.
    pub fn check_room_for_marks(&self, section: &Section, named: usize, problems: &mut Diagnostics) {
        let count = (0..section.classes.len()).filter(|index| section.needs_automatic_mark(*index)).count();
        // Under `via`, no mark means other traffic.
        let count = count + usize::from(section.via.is_some());
        let (needed, mask) = ((count + named) as u64, self.mark_mask);
        if count > 0 && needed > capacity(mask) {
            let direction = section.direction;
            let message =
                format!("the {direction} needs {needed} marks, and `mark_mask` {mask:#x} holds {}", capacity(mask));
            let fix = format!("write `mark_mask: {:#x}`, if no other software uses those bits", widened(mask, needed));
            problems.error(Code::MaskTooSmall, self.mask_span.unwrap_or(section.span), message, fix);
        }
    }
}

/// Zero is no mark.
fn capacity(mask: u32) -> u64 {
    (1 << mask.count_ones()) - 1
}

/// Grows the mask downwards, then upwards, until it holds `needed` marks.
fn widened(mut mask: u32, needed: u64) -> u32 {
    while capacity(mask) < needed && mask != u32::MAX {
        mask |= if mask | (mask >> 1) != mask { mask >> 1 } else { mask << 1 };
    }
    mask
}
