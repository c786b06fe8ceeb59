//! The tc filters that bring a packet to its ifb and its class.

use std::collections::BTreeMap;

use super::{Context, report_missing};
use crate::diagnostic::{Code, Diagnostics};
use crate::model::names::{self, CATCH_ALL_PRIO, DEFAULT_MINOR, REDIRECT_PRIO_OWN_SLOT, RETURN_PRIO, Slot};
use crate::model::{
    Action, Classifier, Device, Direction, Discipline, Filter, FilterSlot, Handle, Ingress, Kind, MarkRestore, Qdisc,
    Verdict,
};

/// An fw filter cannot change its mask, so each mask has its own priority, and a new filter
/// stands beside the old one until the rules have changed.
fn fw_prio(mask: u32) -> u16 {
    (1 + mask.leading_zeros() * 32 + mask.trailing_zeros()) as u16
}

pub fn class_filters(context: &Context, problems: &mut Diagnostics) -> BTreeMap<FilterSlot, Filter> {
    let section = context.section;
    let restores_marks = section.direction == Direction::Downlink && section.classifies();
    // The mark would outlive the ifb and reach policy routing.
    let restored_bits =
        if context.features.mark_restore == Some(MarkRestore::Ctinfo) { context.mask } else { u32::MAX };
    let verdict = |minor| Verdict {
        class: Some(Handle::new(context.handle(), minor)),
        actions: Vec::from_iter(restores_marks.then_some(Action::ClearMark { mask: restored_bits })),
    };

    let mut filters = BTreeMap::new();
    if section.classifies() && context.features.fw {
        let entries = context.ids.iter().filter_map(|ids| Some((ids.mark?, verdict(ids.minor)))).collect();
        filters
            .insert(FilterSlot::at(fw_prio(context.mask)), Filter::new(Classifier::Fw { mask: context.mask, entries }));
    }
    if restores_marks || context.design().needs_catch_all {
        require_u32(context, problems);
        filters.insert(FilterSlot::at(CATCH_ALL_PRIO), Filter::catch_all(verdict(DEFAULT_MINOR)));
    }
    filters
}

fn require_u32(context: &Context, problems: &mut Diagnostics) {
    if !context.features.u32 {
        report_missing("u32 classifier", "cls_u32", context.section.span, problems);
    }
}

/// Sends the section's traffic on the interface `name` to the context's ifb.
pub fn redirect(name: &str, device: &mut Device, context: &Context, problems: &mut Diagnostics) {
    let section = context.section;
    require_u32(context, problems);
    if !context.features.mirred {
        report_missing("mirred action, which sends packets to an ifb", "act_mirred", section.span, problems);
    }
    let restore =
        (section.direction == Direction::Downlink && section.classifies()).then(|| restore_action(context, problems));
    let actions = restore.into_iter().chain([Action::Redirect { device: Some(context.device.clone()) }]).collect();
    let filter = Filter::catch_all(Verdict { class: None, actions });
    match section.direction {
        Direction::Downlink => {
            device.ingress = Some(Ingress {
                filters: [(FilterSlot::at(REDIRECT_PRIO_OWN_SLOT), filter)].into(),
                ..Ingress::default()
            });
        }
        // An HTB with no classes passes packets straight on when they come back from the ifb.
        Direction::Uplink => {
            context.require(Kind::Htb, section.span, problems);
            let funnel = Qdisc::new(names::handle(name, Slot::Funnel), Discipline::new(Kind::Htb));
            // The kernel excuses them from the first filter that matches. If that is someone else's
            // egress filter, the redirect would send them round for ever.
            let returning = (FilterSlot::at(RETURN_PRIO), Filter::returning_from(&context.device));
            let filters = [returning, (FilterSlot::at(CATCH_ALL_PRIO), filter)].into();
            device.root = Some(Qdisc { filters, ..funnel });
        }
    }
}

fn restore_action(context: &Context, problems: &mut Diagnostics) -> Action {
    let features = context.features;
    let parts = [
        (features.mark_restore.is_some(), "act_ctinfo or act_connmark"),
        (features.skbedit, "act_skbedit"),
        (features.fw, "cls_fw"),
    ];
    let missing: Vec<&str> = parts.into_iter().filter(|(is_there, _)| !is_there).map(|(_, module)| module).collect();
    if !missing.is_empty() {
        let message = format!(
            "downloads are classified by their connection mark, and this kernel cannot read it at ingress: it lacks {}",
            missing.join(", ")
        );
        problems.error(
            Code::KernelLacks,
            context.section.span,
            message,
            "load those modules, or give the downlink a `rate` and no classes",
        );
    }
    match features.mark_restore {
        Some(MarkRestore::Ctinfo) => Action::Ctinfo { mask: context.mask },
        _ => Action::Connmark,
    }
}
