//! What a change does to traffic, below the changed settings.

use super::{MOST_SHOWN, code};
use crate::analyze::effects::{Effects, Shift};
use crate::report::{BOLD, DIM};
use crate::units;

const INCOMPLETE: &str = "ther traffic may change class too: these matches are too tangled to search in full";

/// The items to show, and the number left out.
fn shown<T>(items: &[T], verbose: bool) -> (&[T], usize) {
    let count = if verbose { items.len() } else { items.len().min(MOST_SHOWN) };
    (&items[..count], items.len() - count)
}

fn rates(shift: &Shift) -> String {
    format!("{} → {}", units::rate_estimate(shift.from_bits_per_second), units::rate_estimate(shift.to_bits_per_second))
}

pub fn text(effects: &Effects, verbose: bool) -> String {
    let mut out = format!("{BOLD}effects on {} {}{BOLD:#}\n", effects.interface, effects.direction);
    let more = |hidden| if hidden > 0 { format!("  and {hidden} more; -v shows them all\n") } else { String::new() };
    let (moves, hidden) = shown(&effects.moves, verbose);
    out.extend(
        moves.iter().map(|one| format!("  traffic moves from {} to {}, such as {}\n", one.from, one.to, one.example)),
    );
    out += &more(hidden);
    if !effects.moves_complete {
        out += &format!("  o{INCOMPLETE}\n");
    }
    let (shifts, hidden) = shown(&effects.shares, verbose);
    for shift in shifts {
        let aside = if shift.edited { String::new() } else { format!("  {DIM}[its own lines are the same]{DIM:#}") };
        out += &format!("  under full load {} gets {}{aside}\n", shift.class, rates(shift));
    }
    out + &more(hidden)
}

pub fn markdown(effects: &Effects, verbose: bool) -> String {
    let mut out = format!("\n#### Effects on {}\n", code(&format!("{} {}", effects.interface, effects.direction)));
    let more = |hidden| if hidden > 0 { format!("\nAnd {hidden} more.\n") } else { String::new() };
    let (moves, hidden) = shown(&effects.moves, verbose);
    if !moves.is_empty() {
        out += "\n| Traffic moves from | To | Such as |\n|---|---|---|\n";
        out.extend(
            moves.iter().map(|one| format!("| {} | {} | {} |\n", code(&one.from), code(&one.to), code(&one.example))),
        );
    }
    out += &more(hidden);
    if !effects.moves_complete {
        out += &format!("\nO{INCOMPLETE}.\n");
    }
    let (shifts, hidden) = shown(&effects.shares, verbose);
    if !shifts.is_empty() {
        out += "\n| Class | Under full load | Its own lines |\n|---|---|---|\n";
    }
    for shift in shifts {
        let lines = if shift.edited { "changed" } else { "**the same**" };
        out += &format!("| {} | {} | {lines} |\n", code(&shift.class), rates(shift));
    }
    out + &more(hidden)
}
