//! One packet, as `explain` and `expect` describe it.

use std::collections::BTreeMap;

use super::{Case, Cgroup, Family, Field, Item, Lens, Names, SetId, Syntax};
use crate::diagnostic::suggest;
use crate::units::UnitError;

/// A field that was not given has a value that no list holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet(pub BTreeMap<Field, Item>);

impl Packet {
    /// One of the case's packets, with only the fields that the case requires.
    pub fn sample(case: &Case) -> Self {
        let item = |field: Field| {
            let family = case.family().filter(|_| field.syntax() == Syntax::Address);
            Some((field, Item { family, ..Item::one(case.required(field)?.least()?) }))
        };
        let mut packet = Self::default();
        packet.0.extend(case.tests().filter_map(|(field, _)| item(field)));
        packet
    }

    pub fn field(key: &str) -> Result<Field, UnitError> {
        Field::all().find(|field| field.name() == key).ok_or_else(|| {
            let fix = match Field::all().find(|field| field.facts().either.is_some_and(|(name, _)| name == key)) {
                Some(end) => format!("say which end: `{}` or `{}`", end.reversed().name(), end.name()),
                None => suggest(key, Field::all().map(Field::name)),
            };
            UnitError::new(format!("a packet has no key `{}`", key.escape_debug()), fix)
        })
    }

    pub fn set(&mut self, key: &str, text: &str, names: &dyn Names) -> Result<(), UnitError> {
        let field = Self::field(key)?;
        match SetId::named(text).filter(|_| field.syntax() == Syntax::Address) {
            Some(set) => self.0.insert(field.through(Lens::In(set)), Item::one(1u8)),
            None => field.syntax().parse_one(text, names).map(|item| self.0.insert(field.through(item.lens), item))?,
        };
        Ok(())
    }

    pub fn has(&self, field: Field) -> bool {
        self.0.contains_key(&field)
    }

    /// Gives the field a value, unless it has one.
    pub fn assume(&mut self, field: Field, value: impl Into<u128>) {
        self.0.entry(field).or_insert(Item::one(value));
    }

    pub fn value(&self, field: Field) -> Option<u128> {
        match (field, self.0.get(&field)) {
            (Field::Family, None) => self.family().map(|family| family as u128),
            (Field::Proto, Some(&Item::ICMP)) => Some(self.family().unwrap_or(Family::V4).icmp().into()),
            (Field::Tail(end, bits), None) => {
                let address = self.0.get(&end.address()).filter(|_| self.family() == Some(Family::V6));
                address.map(|address| address.low & u128::MAX >> (128 - bits))
            }
            (Field::In(..), None) => Some(0),
            (Field::Local, None) if self.has(Field::Mac) => Some(0),
            (Field::Within(outer), None) => self.cgroups().any(|own| own.is_within(outer)).then_some(1),
            (Field::Local, None) if self.has_socket() => Some(1),
            (Field::Local, None) if self.has(Field::From) || self.has(Field::To) => Some(0),
            (_, item) => item.map(|item| item.low),
        }
    }

    /// Each key that was given, with its value as `set` reads it.
    pub fn given(&self) -> Vec<(&'static str, String)> {
        let told = |(field, item): (&Field, &Item)| match *field {
            Field::In(_, set) => (item.low == 1).then(|| (field.name(), set.name())),
            Field::Within(own) => {
                let is_innermost = self.cgroups().all(|other| own.is_within(other));
                is_innermost.then(|| (field.name(), own.path()))
            }
            Field::Tail(..) => Some((
                field.name(),
                Syntax::Address.show(Item { lens: Lens::Whole, family: Some(Family::V6), ..*item }),
            )),
            _ => Some((field.name(), field.syntax().show(*item))),
        };
        self.0.iter().filter_map(told).collect()
    }

    fn cgroups(&self) -> impl Iterator<Item = Cgroup> {
        self.0.keys().filter_map(|field| if let Field::Within(cgroup) = field { Some(*cgroup) } else { None })
    }

    fn has_socket(&self) -> bool {
        self.0.keys().any(|field| field.is_of_socket())
    }

    pub fn family(&self) -> Option<Family> {
        self.families().next()
    }

    /// The family that each of the keys tells, of those that tell one.
    fn families(&self) -> impl Iterator<Item = Family> {
        let named = self.0.get(&Field::Family).and_then(|item| Family::BOTH.get(item.low as usize).copied());
        named.into_iter().chain(self.0.values().filter_map(|item| item.family))
    }

    /// Whether the other keys leave room for `field`.
    pub fn can_have(&self, field: Field) -> bool {
        let (only, proto) = (field.facts().protocols, self.value(Field::Proto));
        let local = self.0.get(&Field::Local).map(|local| local.low == 1);
        match field {
            Field::From | Field::To | Field::Mac => !self.has_socket() && local != Some(true),
            Field::Within(own) if self.cgroups().any(|other| !own.is_within(other) && !other.is_within(own)) => false,
            Field::User | Field::Within(_) => !self.has(Field::From) && !self.has(Field::Mac) && local != Some(false),
            _ => only.is_empty() || proto.is_none_or(|proto| only.contains(&(proto as u8))),
        }
    }

    /// Whether some choice of the keys that were not given would satisfy `case`.
    pub fn may_satisfy(&self, case: &Case) -> bool {
        let mut packet = self.clone();
        if let Some(family) = self.family().or(case.family()) {
            packet.assume(Field::Family, family as u128);
        }
        let fits_protocol = |field: &Field| {
            let only = field.facts().protocols;
            only.is_empty()
                || case.test(Field::Proto).is_none_or(|test| only.iter().any(|proto| test.holds(Some((*proto).into()))))
        };
        packet.0.keys().all(fits_protocol)
            && case.tests().all(|(field, test)| match packet.value(field) {
                _ if matches!(field, Field::In(..)) && !packet.has(field) => true,
                None => test.negated || packet.can_have(field),
                value => test.holds(value),
            })
    }

    /// Refuses a description that no upload, or no download, fits.
    pub fn check(&self, is_download: bool) -> Result<(), UnitError> {
        if self.families().min() != self.families().max() {
            return Err(UnitError::new("the packet is both IPv4 and IPv6", "keep to one family"));
        }
        if is_download && self.has(Field::From) {
            return Err(UnitError::new(
                "a download comes in by the policy's interface, so it has no `from`",
                "remove the key; `to` names the interface that it leaves by",
            ));
        }
        if !is_download && self.has(Field::To) {
            return Err(UnitError::new("an upload leaves by the policy's interface", "remove `to`"));
        }
        let Some(field) = self.0.keys().find(|field| !self.can_have(**field)) else { return Ok(()) };
        let protocols: Vec<String> =
            field.facts().protocols.iter().map(|proto| Syntax::Proto.show(Item::one(*proto))).collect();
        Err(match (field.syntax(), field.name()) {
            _ if protocols.is_empty() => UnitError::new(
                "the packet is both forwarded and this machine's own",
                "keep `from` or `to` for the one, and `user` or `local=true` for the other",
            ),
            (Syntax::Port, _) => {
                UnitError::new("this protocol has no ports", format!("remove them, or use {}", protocols.join(", ")))
            }
            (_, key) => UnitError::new(
                format!("`{key}` describes a packet of another protocol"),
                format!("remove `{key}` or `proto`"),
            ),
        })
    }
}

/// As arguments for `explain`.
impl std::fmt::Display for Packet {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let words: Vec<String> = self.given().iter().map(|(key, value)| format!("{key}={value}")).collect();
        out.write_str(&words.join(" "))
    }
}
