//! Other users of the packet's and the connection's mark.

use super::rules::{Access, Firewall, MANGLE_PRIORITY, Mark, MarkUse, Visit};
use super::{Check, Report, Subject};
use crate::compile::NFT_PRIORITY;
use crate::model::{Direction, Table};
use crate::netlink::MarkRule;

/// One use, by a firewall rule or, with no visit, by a routing rule.
struct User<'a> {
    used: MarkUse,
    visit: Option<&'a Visit<'a>>,
    text: String,
}

pub fn check(subject: &Subject, firewall: &Firewall, routing: &[MarkRule], report: &mut Report) {
    if !subject.has_rules() {
        return;
    }
    let visits = firewall.visits(&subject.interfaces);
    let in_firewall = visits.iter().flat_map(|visit| {
        visit.rule.marks.iter().map(move |used| User { used: *used, visit: Some(visit), text: visit.describe() })
    });
    let users: Vec<User> = in_firewall.chain(routing.iter().map(routing_user)).collect();
    let has_whole_test = users
        .iter()
        .any(|User { used, .. }| (used.mark, used.access, used.mask) == (Mark::Packet, Access::Test, u32::MAX));

    let (ours, name) = (subject.policy.mark_mask, subject.name());
    let strangers = users.iter().filter(|user| !is_invited(user.used, subject));
    let (sharing, others): (Vec<&User>, Vec<&User>) = strangers.partition(|user| bits(user.used) & ours != 0);
    let taken = users.iter().fold(0, |taken, user| taken | bits(user.used));
    report.find_in(
        sharing.iter().map(|user| user.text.clone()).collect(),
        Check::MarkBits,
        name.as_deref(),
        format!("other rules use mark bits inside qosctl's `mark_mask`, {ours:#x}, and each overwrites the other"),
        match free_mask(ours, taken) {
            Some(free) => {
                format!("write `mark_mask: {free:#x}`, which nothing here uses, with any class's `mark` inside it")
            }
            None => format!("narrow `mark_mask` to bits outside {taken:#x}, or move those rules to other bits"),
        },
    );

    let whole = others.iter().filter(|user| user.used.mask == u32::MAX);
    let harmful =
        whole.filter(|user| user.visit.is_some_and(|visit| meets_our_bits(user.used, visit, subject, has_whole_test)));
    report.find_in(
        harmful.map(|user| user.text.clone()).collect(),
        Check::WholeMark,
        name.as_deref(),
        "a rule compares or overwrites a whole mark while qosctl's bits are in it".into(),
        format!("give it a mask within {:#x}: iptables takes VALUE/MASK, and --mask to save or restore", !ours),
    );
}

fn routing_user<'a>(rule: &MarkRule) -> User<'a> {
    let MarkRule { priority, mark, mask, .. } = *rule;
    let masked = if mask == u32::MAX { String::new() } else { format!("/{mask:#x}") };
    User {
        used: MarkUse { mark: Mark::Packet, access: Access::Test, value: mark, mask },
        visit: None,
        text: format!(
            "ip{} rule, priority {priority}: fwmark {mark:#x}{masked}",
            if rule.is_ipv6 { " -6" } else { "" }
        ),
    }
}

/// The bits that a rule lays claim to. One with no mask claims only those of its value.
fn bits(used: MarkUse) -> u32 {
    if used.mask == u32::MAX { used.value } else { used.mask }
}

/// A policy that names a class's mark means other rules to read it, or to set and keep it.
fn is_invited(used: MarkUse, subject: &Subject) -> bool {
    let mut classes = subject.policy.sections.iter().flat_map(|section| &section.classes);
    match used.value & subject.policy.mark_mask {
        0 => classes.any(|class| class.takes_marked) && (used.access == Access::Copy || used.value == 0),
        value => classes.any(|class| {
            class.mark.is_some_and(|mark| mark.value == value) && (class.takes_marked || used.access == Access::Test)
        }),
    }
}

/// qosctl's bits are in a packet's mark only after its rules in POSTROUTING, but they stay in the
/// connection's.
fn meets_our_bits(used: MarkUse, visit: &Visit, subject: &Subject, has_whole_test: bool) -> bool {
    // This is wg-quick's way, which the marking rules step around.
    if visit.path.is_udp
        && visit.priority == MANGLE_PRIORITY
        && visit.rule.marks.iter().any(|used| used.access == Access::Copy)
    {
        return false;
    }
    let our_priority = if subject.uses(Table::Nft) { NFT_PRIORITY } else { MANGLE_PRIORITY };
    let is_after_ours = visit.path.follows_our_jump || visit.priority > our_priority;
    let has_left = is_after_ours && visit.hook == "postrouting" && visit.path.may_leave;
    let has_arrived = is_after_ours && matches!(visit.hook, "input" | "forward") && visit.path.may_arrive;
    let (uplink, downlink) = (subject.classifies(Direction::Uplink), subject.classifies(Direction::Downlink));
    match (used.mark, used.access) {
        (Mark::Packet, Access::Copy) => (uplink && has_left) || (downlink && has_whole_test),
        (Mark::Packet, _) => uplink && has_left,
        // With no downlink, only connections that nobody has marked get our bits.
        (Mark::Connection, Access::Test) => downlink || used.value == 0,
        (Mark::Connection, _) => downlink && (has_left || has_arrived),
    }
}

/// As many bits as `ours` has, in a row, on a digit's boundary if that is possible.
fn free_mask(ours: u32, taken: u32) -> Option<u32> {
    let highest = u32::MAX.checked_shl(ours.count_zeros())?;
    let shifts = [8, 4, 1].into_iter().flat_map(|step| (0..=ours.count_zeros()).step_by(step));
    shifts.map(|shift| highest >> shift).find(|mask| mask & taken == 0)
}
