//! The firewall rules that give packets their class.
//!
//! Every packet is classified anew, so a changed policy holds for open connections at once. An
//! upload carries its class as its priority, and a download in its connection's mark, since the
//! ingress hook comes before NAT.

mod classify;
mod downloads;
mod lists;
mod reach;
mod tree;
mod uploads;
mod walk;
mod writer;

use std::collections::BTreeMap;

pub use uploads::WG_QUICK_MARKS;
pub use walk::most_rules;

use super::Context;
use crate::diagnostic::{Code, Diagnostics};
use crate::firewall::{self, Backend};
use crate::matching::{Case, Field, UDP, Values, syntax};
use crate::model::{Direction, Effect, Features, FirewallKind, LinkFacts, Mark, Ruleset, Table};
use crate::policy::Policy;
use writer::Writer;

/// At about 130 instructions each, more cost a router as much as all else that it does for a packet.
const MANY_RULES: usize = 100;

pub fn build(
    policy: &Policy,
    interfaces: &[(&String, &LinkFacts)],
    contexts: &[Context],
    features: &Features,
    problems: &mut Diagnostics,
) -> BTreeMap<Table, Ruleset> {
    let classifying = |direction| {
        contexts.iter().find(|context| context.section.direction == direction && context.section.classifies())
    };
    let (uplink, downlink) = (classifying(Direction::Uplink), classifying(Direction::Downlink));
    let Some(first) = uplink.or(downlink) else { return BTreeMap::new() };

    let backend = choose_backend(policy, first, features, problems);
    check_names(policy, backend, problems);
    let mut writer = Writer::new(backend, backend.abilities().tables_for(features.ipv6).collect(), policy.mark_mask);
    let mut frames = Writer::new(firewall::backend(Table::Bridge.kind()), vec![Table::Bridge], policy.mark_mask);
    for (interface, link) in interfaces {
        (writer.interface, frames.interface) = (interface.to_string(), interface.to_string());
        let names = by_names([*interface].into_iter().chain(&link.uppers), backend);
        downlink.into_iter().for_each(|downlink| downloads::write(&mut writer, downlink, &names));
        let sees_frames = reach::can_see_frames(policy, features);
        let blurred = by_names(link.blurred.iter().filter(|_| sees_frames), backend);
        uploads::write(&mut writer, uplink, downlink, &names.without(&blurred), policy.conntrack);
        if let Some(uplink) = uplink.filter(|_| sees_frames) {
            let ports = by_names(&link.bridge_ports, frames.backend);
            uploads::write_for_frames(&mut frames, uplink, &ports, !blurred.is_empty());
        }
        reach::check(policy, interface, link, features, problems);
    }
    let firewall = writer.finish().into_iter().chain(frames.finish()).collect();
    if let Some(most) = Some(most_rules(&firewall)).filter(|most| *most > MANY_RULES) {
        let message = format!("a packet may have to walk {most} firewall rules");
        let fix = "put classes that match by the same key next to each other, and write `src` or `dport` for `host` or `port`";
        problems.warn(Code::SlowRules, first.section.span, message, fix);
    }
    firewall
}

fn choose_backend(
    policy: &Policy,
    context: &Context,
    features: &Features,
    problems: &mut Diagnostics,
) -> &'static dyn Backend {
    let automatic = if features.iptables || !features.nft { FirewallKind::Iptables } else { FirewallKind::Nftables };
    let (kind, span) = policy.firewall.map_or((automatic, context.section.span), |named| (named.value, named.span));
    let backend = firewall::backend(kind);
    if let Some(table) = backend.abilities().tables_for(features.ipv6).find(|table| !features.has_program(*table)) {
        let message = format!("matching packets needs `{}`, which is not installed", backend.command(table).0);
        let fix = format!("install it: `apt-get install {}`", backend.abilities().package);
        problems.error(Code::KernelLacks, span, message, fix);
    }
    backend
}

/// Neither firewall can quote these characters.
fn can_name(interface: &str, backend: &dyn Backend) -> bool {
    !interface.contains(['"', '\\']) && !interface.ends_with(backend.abilities().wildcard)
}

fn check_names(policy: &Policy, backend: &dyn Backend, problems: &mut Diagnostics) {
    let mut names = Vec::from_iter(policy.interfaces.iter().map(|name| (name.value.clone(), name.span)));
    for entry in policy.sections.iter().flat_map(|section| &section.classes).flat_map(|class| &class.matches) {
        let listed = entry
            .cases
            .iter()
            .flat_map(|case| [Field::From, Field::To].map(|field| case.test(field)))
            .flatten()
            .flat_map(|test| test.values.intervals());
        names.extend(listed.map(|name| (syntax::show_interface(*name, '*'), entry.span)));
    }
    let wildcard = backend.abilities().wildcard;
    for (name, span) in names {
        if !can_name(&name, backend) {
            let message = format!("the firewall would misread the interface name `{name}`");
            problems.error(
                Code::Interface,
                span,
                message,
                format!("name one interface, with no quote, backslash or final `{wildcard}`"),
            );
        }
    }
}

/// Gives our bits of the packet's mark that value, unless the user's firewall chose a class with them.
fn reset_marks(writer: &mut Writer, chain: &str, context: &Context, value: u32) {
    if !has_user_marks(context) {
        return writer.always(chain, writer.set_mark(Mark::Packet, value));
    }
    let keep = writer.name(if context.section.direction == Direction::Uplink { "UPKEEP" } else { "DNKEEP" });
    if !writer.has_chain(&keep) {
        for mark in context.section.classes.iter().filter_map(classify::users_mark) {
            writer.when(&keep, &[writer.mark_is(mark)], Effect::Return);
        }
        writer.always(&keep, writer.set_mark(Mark::Packet, 0));
    }
    writer.always(chain, Effect::Jump(keep));
    if value != 0 {
        writer.when(chain, &[writer.mark_is(0)], writer.set_mark(Mark::Packet, value));
    }
}

fn has_user_marks(context: &Context) -> bool {
    context.section.classes.iter().any(|class| class.takes_marked.is_some())
}

/// wg-quick compares and copies whole marks on UDP, and its rules may run after iptables' own.
fn udp() -> Case {
    Case::of(Field::Proto, Values::one(UDP))
}

fn by_names<'a>(interfaces: impl IntoIterator<Item = &'a String>, backend: &dyn Backend) -> Values {
    Values::each(interfaces.into_iter().filter(|name| can_name(name, backend)).map(|name| syntax::interface(name)))
}
