//! The kernel's qdiscs, classes and filters as the model's devices.

use std::collections::{BTreeMap, HashMap};

use super::attributes::View;
use super::options::{self, TCA_OPTIONS};
use super::request::message;
use super::socket::{Failure, Socket};
use super::{Link, class, filter, stab};
use crate::model::names::{self, REDIRECT_PRIO_OWN_SLOT, REDIRECT_PRIO_SHARED_SLOT};
use crate::model::{Class, Device, Filter, FilterSlot, Handle, Ifb, Ingress, Kind, Qdisc};

const TCMSG: usize = 20;
const TCA_KIND: u16 = 1;
pub const TCA_CHAIN: u16 = 11;

/// One message of a tc dump.
pub struct Record<'a> {
    pub index: u32,
    pub handle: Handle,
    pub parent: Handle,
    pub info: u32,
    pub kind: String,
    pub attributes: View<'a>,
}

type Filters = BTreeMap<FilterSlot, Filter>;

impl Socket {
    /// An `index` of zero lists every device's qdiscs.
    pub(super) fn dump_tc<T>(
        &mut self,
        kind: u16,
        index: u32,
        parent: Handle,
        decode: impl Fn(Record) -> Option<T>,
    ) -> Result<Vec<T>, Failure> {
        self.dump(kind, &message(index, parent, 0, 0, Vec::new()).0, |message| {
            let attributes = message.skip(TCMSG);
            let kind = attributes.at(TCA_KIND).text();
            decode(Record {
                index: message.u32(4),
                handle: message.u32(8).into(),
                parent: message.u32(12).into(),
                info: message.u32(16),
                kind,
                attributes,
            })
        })
    }

    /// Every device with its root and ingress slot. Only our ifbs, and those that `in_full`
    /// chooses, get the rest of their tree.
    pub fn devices(
        &mut self,
        links: &[Link],
        in_full: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, Device>, Failure> {
        let mut qdiscs: HashMap<u32, Vec<(Handle, Qdisc)>> = HashMap::new();
        for (index, parent, qdisc) in self.dump_tc(libc::RTM_GETQDISC, 0, Handle::NONE, decode_qdisc)? {
            qdiscs.entry(index).or_default().push((parent, qdisc));
        }
        let mut devices = BTreeMap::new();
        for link in links {
            let mut by_parent: BTreeMap<Handle, Qdisc> =
                qdiscs.remove(&link.index).unwrap_or_default().into_iter().collect();
            let ingress = by_parent
                .remove(&Handle::INGRESS)
                .map(|slot| self.ingress(link, slot.discipline.name() == "clsact", links))
                .transpose()?;
            let mut root = by_parent.remove(&Handle::ROOT);
            if let Some(root) =
                root.as_mut().filter(|root| link.is_our_ifb() || in_full(&link.name) || names::is_funnel(root.handle))
            {
                let mut classes = self.classes(link)?;
                let is_foreign = !names::is_handle_of(&link.name, root.handle);
                self.fill(root, &mut Parts { link, links, qdiscs: &mut by_parent, classes: &mut classes, is_foreign })?;
            }
            devices.insert(
                link.name.clone(),
                Device {
                    ifb: link.is_our_ifb().then_some(Ifb { up: link.up }),
                    root,
                    ingress,
                    settings: BTreeMap::new(),
                },
            );
        }
        Ok(devices)
    }

    fn classes(&mut self, link: &Link) -> Result<BTreeMap<Handle, Class>, Failure> {
        let classes = self.dump_tc(libc::RTM_GETTCLASS, link.index, Handle::NONE, |record| {
            let shape = class::decode(Kind::named(&record.kind), record.attributes.at(TCA_OPTIONS))?;
            let parent = if record.parent == Handle::ROOT { 0 } else { record.parent.minor };
            // HFSC lists its root as a class.
            (record.handle.minor != 0).then_some((record.handle, Class { parent, shape }))
        })?;
        Ok(classes.into_iter().collect())
    }

    fn fill(&mut self, qdisc: &mut Qdisc, parts: &mut Parts) -> Result<(), Failure> {
        let own = Handle::new(qdisc.handle, 0)..=Handle::new(qdisc.handle, u16::MAX);
        qdisc.classes =
            parts.classes.extract_if(own.clone(), |_, _| true).map(|(id, class)| (id.minor, class)).collect();
        // A qdisc with one child, such as tbf, takes `H:` for `H:1`.
        qdisc.children =
            parts.qdiscs.extract_if(own, |_, _| true).map(|(parent, child)| (parent.minor.max(1), child)).collect();

        let kind = qdisc.discipline.kind;
        if Kind::CLASSFUL.contains(&kind) || kind.buckets_param().is_some() || matches!(kind, Kind::Cake | Kind::Other)
        {
            // A class's own filters act only on what a filter above sends it, which ours never do.
            let holders =
                if parts.is_foreign && kind != Kind::Qfq { qdisc.inner_classes() } else { Default::default() };
            for minor in [0].into_iter().chain(holders.into_iter().filter(|minor| *minor != 0)) {
                qdisc.filters.extend(self.filters(parts.link, Handle::new(qdisc.handle, minor), minor, parts.links)?);
            }
        }
        qdisc.children.values_mut().try_for_each(|child| self.fill(child, parts))
    }

    fn ingress(&mut self, link: &Link, clsact: bool, links: &[Link]) -> Result<Ingress, Failure> {
        let ours = [REDIRECT_PRIO_OWN_SLOT, REDIRECT_PRIO_SHARED_SLOT].map(FilterSlot::at);
        let (filters, foreign) = self
            .filters(link, Handle::INGRESS_FILTERS, 0, links)?
            .into_iter()
            .partition(|(slot, _)| ours.contains(slot));
        Ok(Ingress { clsact, filters, foreign })
    }

    fn filters(&mut self, link: &Link, parent: Handle, class: u16, links: &[Link]) -> Result<Filters, Failure> {
        let records = self.dump_tc(libc::RTM_GETTFILTER, link.index, parent, |record| {
            let slot =
                FilterSlot { class, chain: record.attributes.at(TCA_CHAIN).u32(0), prio: (record.info >> 16) as u16 };
            let classifier =
                filter::decode(&record.kind, record.handle.into(), record.attributes.at(TCA_OPTIONS), links);
            Some((slot, Filter { protocol: u16::from_be(record.info as u16), classifier }))
        })?;
        let mut filters = Filters::new();
        for (slot, record) in records {
            match filters.get_mut(&slot) {
                Some(filter) => filter::extend(&mut filter.classifier, record.classifier),
                None => drop(filters.insert(slot, record)),
            }
        }
        Ok(filters)
    }
}

/// One device's dumps, from which its tree is put together.
struct Parts<'a> {
    link: &'a Link,
    links: &'a [Link],
    /// By parent.
    qdiscs: &'a mut BTreeMap<Handle, Qdisc>,
    classes: &'a mut BTreeMap<Handle, Class>,
    is_foreign: bool,
}

/// A qdisc with no handle is a default of the kernel's, which nobody configured.
fn decode_qdisc(record: Record) -> Option<(u32, Handle, Qdisc)> {
    let mut qdisc = Qdisc::new(record.handle.major, options::decode(&record.kind, record.attributes.at(TCA_OPTIONS)));
    qdisc.stab = record.attributes.get(stab::TCA_STAB).map(stab::decode);
    (qdisc.handle != 0).then_some((record.index, record.parent, qdisc))
}
