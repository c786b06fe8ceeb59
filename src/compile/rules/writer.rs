//! Collects rules, and has the chosen back end spell them.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::{iptables, nft};
use crate::model::names::{self, CHAIN_PREFIX};
use crate::model::{Handle, Hook, Ruleset, Set, Table};
use crate::policy::{Backend, Case, Family};

/// A test beside a rule's `Case`. Marks are compared under the policy's mask.
#[derive(Clone, Copy)]
pub enum Guard<'a> {
    MarkIs(u32),
    /// The packet's mark has bits outside the mask.
    ForeignBits,
    ConnectionClassified,
    ConnectionUnclassified,
    /// No bit at all of the connection's mark is set.
    ConnectionUnmarked,
    ForeignConnectionBits,
    InSet(Probe<'a>),
}

/// Marks are written under the policy's mask.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    SetMark(u32),
    /// Packet's mark to connection's.
    Save,
    Restore,
    ClearConnection,
    Classify(Handle),
    Jump(&'a str),
    Goto(&'a str),
    Return,
    /// Marks the packet as its address's element says and leaves the chain, if there is one.
    /// The flag asks for the element's priority too.
    LookUp(Probe<'a>, bool),
}

/// One end of a packet, cut to a prefix length, against a set.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    pub set: &'a str,
    pub family: Family,
    pub is_source: bool,
    pub prefix_length: u8,
}

/// What a set's element does to a packet.
pub struct Outcome {
    pub mark: u32,
    pub class: Option<Handle>,
    /// nftables cannot map an address to some bits of a mark, so it goes to a chain for the class.
    pub chain: String,
}

pub struct Writer {
    pub backend: Backend,
    /// Whose rules are being written.
    pub interface: String,
    families: &'static [Family],
    mask: u32,
    tables: BTreeMap<Table, Ruleset>,
}

impl Writer {
    pub fn new(backend: Backend, families: &'static [Family], mask: u32) -> Self {
        Self { backend, interface: String::new(), families, mask, tables: BTreeMap::new() }
    }

    pub fn finish(self) -> BTreeMap<Table, Ruleset> {
        self.tables
    }

    pub fn name(&self, role: &str) -> String {
        names::chain(&self.interface, role)
    }

    /// iptables' mangle table has a fixed priority, which others' nftables rules use too. Our own
    /// nftables chains simply come later. With the whole mark ours, there are no others.
    pub fn shares_priority_with_others(&self) -> bool {
        self.backend == Backend::Iptables && self.mask != u32::MAX
    }

    /// Each table that holds rules, and the family that it is limited to.
    fn targets(&self) -> Vec<(Table, Option<Family>)> {
        match self.backend {
            Backend::Iptables => self
                .families
                .iter()
                .map(|family| ([Table::Iptables, Table::Ip6tables][*family as usize], Some(*family)))
                .collect(),
            Backend::Nftables => vec![(Table::Nft, None)],
        }
    }

    fn chain(&mut self, table: Table, name: &str) -> &mut Vec<String> {
        self.tables.entry(table).or_default().chains.entry(name.into()).or_default()
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.tables.values().any(|ruleset| ruleset.chains.contains_key(name))
    }

    pub fn declare(&mut self, name: &str) {
        for (table, _) in self.targets() {
            self.chain(table, name);
        }
    }

    pub fn always(&mut self, chain: &str, action: Action) {
        self.when(chain, &[], action);
    }

    pub fn when(&mut self, chain: &str, guards: &[Guard], action: Action) {
        self.rule(chain, &Case::default(), guards, action, None);
    }

    /// `class` goes into a comment, with all but plain characters replaced.
    pub fn rule(&mut self, chain: &str, case: &Case, guards: &[Guard], action: Action, class: Option<&str>) {
        let comment: Option<String> = class
            .map(|name| name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect());
        if self.backend == Backend::Nftables && matches!(action, Action::Save | Action::Restore) {
            let (role, rules) = nft::copy_mark(action, self.mask);
            let helper = self.name(role);
            *self.chain(Table::Nft, &helper) = rules;
            return self.rule(chain, case, guards, Action::Jump(&helper), class);
        }
        for (table, family) in self.targets() {
            let rules = match family {
                Some(family) if case.family.is_some_and(|own| own != family) => Vec::new(),
                Some(family) => iptables::rules(family, case, guards, action, self.mask, comment.as_deref()),
                None => nft::rules(case, guards, action, self.mask, comment.as_deref()),
            };
            self.chain(table, chain).extend(rules);
        }
    }

    /// Sends the packets of `case` at a netfilter hook to `chain`, by way of the one chain that
    /// all interfaces share there.
    pub fn hook(&mut self, hook: &str, case: &Case, chain: &str) {
        let shared = format!("{CHAIN_PREFIX}{hook}");
        if !self.has_chain(&shared) {
            for (table, family) in self.targets() {
                let (chain, rule) = if family.is_some() {
                    (hook.into(), format!("-j {shared}"))
                } else {
                    (shared.clone(), nft::base_chain(hook))
                };
                self.tables.entry(table).or_default().hooks.push(Hook { chain, rule, position: None });
            }
        }
        self.rule(&shared, case, &[], Action::Jump(chain), None);
    }

    /// Adds `network` to `set`; with no `outcome`, the set only tells membership.
    pub fn element(&mut self, set: &str, network: IpNet, outcome: Option<Outcome>) {
        let family = Family::of(network);
        let (table, declaration, (key, value)) = match self.backend {
            Backend::Iptables => (
                Table::Ipset,
                iptables::set_declaration(family),
                iptables::element(network, outcome.as_ref(), self.mask),
            ),
            Backend::Nftables => {
                (Table::Nft, nft::set_declaration(family, outcome.is_some()), nft::element(network, outcome.as_ref()))
            }
        };
        let sets = &mut self.tables.entry(table).or_default().sets;
        sets.entry(set.into()).or_insert(Set { declaration, ..Set::default() }).elements.insert(key, value);
        if let Some(outcome) = outcome.filter(|outcome| table == Table::Nft && !self.has_chain(&outcome.chain)) {
            self.always(&outcome.chain, Action::SetMark(outcome.mark));
            outcome.class.into_iter().for_each(|class| self.always(&outcome.chain, Action::Classify(class)));
        }
    }
}
