//! Keeps each download's class in its connection's mark.

use super::writer::Writer;
use super::{classify, has_user_marks, reset_marks, udp};
use crate::compile::Context;
use crate::matching::{Case, Family, Field, Reach, Values};
use crate::model::{Effect, Guard, Mark};

/// The role of the chain that does so for a packet on its way out.
pub const REPLY: &str = "REPLY";

/// Only an upload shows its device or its owner.
pub fn is_told_by_uploads(downlink: &Context) -> bool {
    downlink.section.test_of(|field| field.facts().reach == Reach::Carried).is_some()
}

/// Other software may restore a whole connection mark, with our bits in it, ahead of routing.
pub fn clear_marks(writer: &mut Writer, downlink: &Context, interfaces: &Values) {
    let before_routing = writer.name("PRE");
    writer.hook("PREROUTING", &Case::of(Field::From, interfaces.clone()), &before_routing);
    reset_marks(writer, &before_routing, downlink, 0);
    if writer.shares_priority_with_others() && !has_user_marks(downlink) && downlink.carrier.mark {
        let forget = writer.set_mark(Mark::Connection, 0);
        writer.rule(&before_routing, &udp(), &[writer.has_foreign_bits(Mark::Connection)], forget, None);
    }
}

pub fn write(writer: &mut Writer, downlink: &Context, interfaces: &Values) {
    let [inbound, reply, down, back] = ["IN", REPLY, "DOWN", "BACK"].map(|role| writer.name(role));
    for hook in ["INPUT", "FORWARD"] {
        writer.hook(hook, &Case::of(Field::From, interfaces.clone()), &inbound);
    }

    // An ICMP error shares the mark of the connection that it is about.
    for family in Family::BOTH {
        let icmp = Case::of_family(family).and(Field::Proto, Values::one(family.icmp()));
        for chain in
            [&inbound].into_iter().chain((writer.link.in_vrf || is_told_by_uploads(downlink)).then_some(&reply))
        {
            icmp.iter().for_each(|icmp| writer.rule(chain, icmp, &[Guard::Related], Effect::Return, None));
        }
    }
    if is_told_by_uploads(downlink) {
        writer.when(&inbound, &[writer.is_classified(Mark::Connection, true)], Effect::Return);
    }
    if has_user_marks(downlink) {
        writer.copy_mark(&inbound, &[writer.mark_is(0)], Mark::Packet);
    }
    reset_marks(writer, &inbound, downlink, downlink.default_mark());
    writer.always(&reply, writer.set_mark(Mark::Packet, downlink.default_mark()));
    for (chain, classifier, is_reversed) in [(&inbound, &down, false), (&reply, &back, true)] {
        classify::to_mark(writer, downlink, classifier, is_reversed);
        save_class(writer, chain, classifier.clone());
    }
}

/// By way of the packet's mark, so that another processor never reads a connection's half decided.
pub fn save_class(writer: &mut Writer, chain: &str, classifier: String) {
    writer.always(chain, Effect::Jump(classifier));
    writer.copy_mark(chain, &[], Mark::Connection);
    writer.always(chain, writer.set_mark(Mark::Packet, 0));
}
