//! The firewall rules that give packets their class.
//!
//! Every packet is classified anew, so a changed policy holds for open connections at once. An
//! upload carries its class as its priority, and a download in its connection's mark, since the
//! ingress hook comes before NAT.

mod cgroups;
mod classify;
mod downloads;
mod dscp;
mod lists;
mod reach;
mod tree;
mod uploads;
mod walk;
mod writer;

use std::collections::BTreeMap;

pub use reach::can_see_frames;
pub use uploads::WG_QUICK_MARKS;
pub use walk::most_rules;

use super::Context;
use crate::diagnostic::{Code, Diagnostics};
use crate::firewall::{self, Backend};
use crate::matching::{Case, Family, Field, UDP, Values, interfaces};
use crate::model::{AddressSet, Direction, Effect, Features, FirewallKind, LinkFacts, Mark, Ruleset, Table};
use crate::policy::Policy;
use writer::Writer;

/// At about 130 instructions each, more cost a router as much as all else that it does for a packet.
const MANY_RULES: usize = 100;

/// `via` is the interface that queues the downlink, if any.
pub fn build(
    policy: &Policy,
    interfaces: &[(&String, &LinkFacts)],
    via: Option<(&String, &LinkFacts)>,
    contexts: &[Context],
    features: &Features,
    problems: &mut Diagnostics,
) -> BTreeMap<Table, Ruleset> {
    let with_rules = |direction, is_redirected| {
        let mut all = contexts.iter().filter(|context| context.carrier.priority || context.carrier.mark);
        all.find(|context| (context.section.direction, context.section.is_redirected()) == (direction, is_redirected))
    };
    let uplink = with_rules(Direction::Uplink, false);
    let (downlink, on_lan) = (with_rules(Direction::Downlink, true), with_rules(Direction::Downlink, false));
    let setting_dscp = || contexts.iter().filter(|context| context.section.sets_dscp());
    let with_sets = contexts.first().filter(|_| policy.sets.open().next().is_some());
    // Even where frames alone choose a download's tin, a rule must take it out of the mark again.
    let leaves_tins = contexts.iter().find(|context| context.section.is_redirected() && context.tin_bits() != 0);
    let Some(first) = uplink.or(downlink).or(leaves_tins).or(on_lan).or(setting_dscp().next()).or(with_sets) else {
        return BTreeMap::new();
    };

    let backend = choose_backend(policy, first, features, problems);
    check_names(policy, backend, problems);
    let mut writer = Writer::new(backend, backend.abilities().tables_for(features.ipv6).collect(), policy.mark_mask);
    let mut frames = Writer::new(firewall::backend(Table::Bridge.kind()), vec![Table::Bridge], policy.mark_mask);
    (writer.makes_sets, frames.makes_sets) =
        (!policy.sets.0.is_empty() && features.has_program(backend.abilities().set_table), !policy.sets.0.is_empty());
    writer.cgroups = policy.cgroups.clone();
    let sees_frames = reach::can_see_frames(policy, features);
    for (interface, link) in interfaces {
        writer.turn_to(interface, link);
        frames.turn_to(interface, link);
        let names = by_names([*interface].into_iter().chain(&link.uppers), backend);
        leaves_tins.or(downlink).into_iter().for_each(|downlink| downloads::clear_marks(&mut writer, downlink, &names));
        downlink.into_iter().for_each(|downlink| downloads::write(&mut writer, downlink, &names));
        cgroups::note_connections(&mut writer);

        let on_bridge = uplink.filter(|uplink| sees_frames && !uplink.carrier.frames_alone);
        let is_left_to_frames = sees_frames || uplink.is_some_and(|uplink| uplink.carrier.frames_alone);
        let blurred = by_names(link.blurred.iter().filter(|_| is_left_to_frames), backend);
        if uplink.or(downlink).is_some() {
            uploads::write(&mut writer, uplink, downlink, &names.without(&blurred), policy.conntrack);
        }
        let ports = by_names(&link.bridge_ports, frames.backend);
        if let Some(uplink) = on_bridge {
            uploads::write_for_frames(&mut frames, uplink, &Case::of(Field::To, ports.clone()), !blurred.is_empty());
        }
        let (mut via_path, mut via_frames) = (None, None);
        if let Some((on_lan, (lan, lan_link))) = on_lan.zip(via) {
            let between = |from: Values, to: Values| Case::of(Field::From, from).and(Field::To, to).unwrap_or_default();
            let exits = by_names([lan].into_iter().chain(&lan_link.uppers), backend);
            reach::check_exits(on_lan, lan, &exits, problems);
            uploads::write_via(&mut writer, on_lan, via_path.insert(between(names.clone(), exits)), policy.conntrack);
            let lan_ports = by_names(&lan_link.bridge_ports, frames.backend);
            if sees_frames && !ports.is_empty() && !lan_ports.is_empty() {
                uploads::write_for_frames(
                    &mut frames,
                    on_lan,
                    via_frames.insert(between(ports.clone(), lan_ports)),
                    false,
                );
            }
        }
        // A hook takes its chains in the order of their names, so these come after the classifiers.
        for context in setting_dscp() {
            let (role, hooks, routed, bridged) = match context.section.direction {
                Direction::Uplink => {
                    let bridged = (sees_frames && !ports.is_empty() && !context.carrier.frames_alone)
                        .then(|| Case::of(Field::To, ports.clone()));
                    ("UPDSCP", &["POSTROUTING"][..], Some(Case::of(Field::To, names.without(&blurred))), bridged)
                }
                _ if context.section.via.is_some() => {
                    ("VIADSCP", &["POSTROUTING"][..], via_path.take(), via_frames.take())
                }
                _ => ("INDSCP", &["INPUT", "FORWARD"][..], Some(Case::of(Field::From, names.clone())), None),
            };
            let bridge_hooks = &["FORWARD", "OUTPUT"][..1 + usize::from(!blurred.is_empty())];
            for (writer, hooks, path) in [(&mut writer, hooks, routed), (&mut frames, bridge_hooks, bridged)] {
                let (Some(path), chain) = (path, writer.name(role)) else { continue };
                hooks.iter().for_each(|hook| writer.hook(hook, &path, &chain));
                dscp::write(writer, context, &chain, problems);
                uploads::hold_download_class(writer, &chain, downlink.filter(|_| role == "UPDSCP"));
            }
        }
        for context in uplink.into_iter().chain(downlink).chain(on_lan) {
            reach::check(context, interface, link, sees_frames, problems);
        }
    }
    for (id, set, _) in policy.sets.open() {
        if !features.has_program(backend.abilities().set_table) {
            let fix = features.distribution.install("ipset") + "; or write `firewall: nftables`";
            problems.error(Code::KernelLacks, set.span, "under iptables such a set needs `ipset`", fix);
        }
        for family in Family::BOTH {
            writer.add_set(backend.abilities().set_table, id.in_kernel(family), AddressSet::open(family));
            frames.has_rules().then(|| frames.add_set(Table::Bridge, id.in_kernel(family), AddressSet::open(family)));
        }
    }
    let firewall = writer.finish().into_iter().chain(frames.finish()).collect();
    if let Some(most) = Some(most_rules(&firewall)).filter(|most| *most > MANY_RULES) {
        let message = format!("a packet may have to walk {most} firewall rules");
        let fix = "put classes that match by the same key next to each other, and write `src` or `dport` for `host` or `port`";
        problems.warn(Code::SlowRules, first.section.span, message, fix);
    }
    firewall
}

pub fn firewall_kind(policy: &Policy, features: &Features) -> FirewallKind {
    let automatic = if features.iptables || !features.nft { FirewallKind::Iptables } else { FirewallKind::Nftables };
    policy.firewall.map_or(automatic, |named| named.value)
}

fn choose_backend(
    policy: &Policy,
    context: &Context,
    features: &Features,
    problems: &mut Diagnostics,
) -> &'static dyn Backend {
    let span = policy.firewall.map_or(context.section.span, |named| named.span);
    let backend = firewall::backend(firewall_kind(policy, features));
    if let Some(table) = backend.abilities().tables_for(features.ipv6).find(|table| !features.has_program(*table)) {
        let message = format!("matching packets needs `{}`, which is not installed", backend.command(table).0);
        let fix = features.distribution.install(backend.abilities().package);
        problems.error(Code::KernelLacks, span, message, fix);
    }
    backend
}

/// Neither firewall can quote these characters.
fn can_name(interface: &str, backend: &dyn Backend) -> bool {
    let start = interface.strip_suffix(interfaces::WILDCARD).unwrap_or(interface);
    !start.contains(['"', '\\']) && !start.ends_with(backend.abilities().wildcard)
}

fn check_names(policy: &Policy, backend: &dyn Backend, problems: &mut Diagnostics) {
    let own = policy.interfaces.iter().chain(policy.sections.iter().flat_map(|section| &section.via));
    let mut names = Vec::from_iter(own.map(|name| (name.value.clone(), name.span)));
    for entry in policy.sections.iter().flat_map(|section| &section.classes).flat_map(|class| &class.matches) {
        let tests =
            entry.cases.iter().flat_map(|case| [Field::From, Field::To].map(|field| case.test(field))).flatten();
        let layers = tests.flat_map(|test| interfaces::layers(&test.values));
        let listed = layers.flat_map(|layer| [interfaces::gaps(&layer), layer].map(|part| interfaces::outline(&part)));
        names.extend(listed.flatten().map(|name| (interfaces::show(name, interfaces::WILDCARD), entry.span)));
    }
    let wildcard = backend.abilities().wildcard;
    for (name, span) in names.into_iter().filter(|(name, _)| !can_name(name, backend)) {
        let message = format!("the firewall would misread the interface name `{name}`");
        let fix = format!("write it with no quote, backslash or final `{wildcard}`; a pattern ends in `*`");
        problems.error(Code::Interface, span, message, fix);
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

fn by_names<'a>(names: impl IntoIterator<Item = &'a String>, backend: &dyn Backend) -> Values {
    let usable = names.into_iter().filter(|name| can_name(name, backend));
    usable.map(|name| interfaces::parse(name, interfaces::WILDCARD)).collect()
}
