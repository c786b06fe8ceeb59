//! Tests that must all hold, and the algebra of the packets that pass them.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::{Family, Field, Item, Packet, Reach, Syntax, Values};

/// A packet that lacks the field passes only a negated test.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Test {
    pub values: Values,
    pub negated: bool,
}

impl<V: Into<Values>> From<V> for Test {
    fn from(values: V) -> Self {
        Self { values: values.into(), negated: false }
    }
}

impl Test {
    pub fn holds(&self, value: Option<u128>) -> bool {
        value.is_some_and(|value| self.values.contains(value)) != self.negated
    }

    pub fn opposite(self) -> Self {
        Self { negated: !self.negated, ..self }
    }

    fn intersect(&self, other: &Self) -> Self {
        match (self.negated, other.negated) {
            (false, false) => self.values.intersect(&other.values).into(),
            (false, true) => self.values.without(&other.values).into(),
            (true, false) => other.intersect(self),
            (true, true) => Self::from(self.values.union(&other.values)).opposite(),
        }
    }

    fn union(&self, other: &Self) -> Self {
        self.clone().opposite().intersect(&other.clone().opposite()).opposite()
    }

    pub fn covers(&self, other: &Self) -> bool {
        match (self.negated, other.negated) {
            (false, false) => self.values.covers(&other.values),
            (false, true) => false,
            (true, false) => !self.values.meets(&other.values),
            (true, true) => other.values.covers(&self.values),
        }
    }

    fn meets(&self, other: &Self) -> bool {
        match (self.negated, other.negated) {
            (false, false) => self.values.meets(&other.values),
            (false, true) => !other.values.covers(&self.values),
            (true, false) => other.meets(self),
            (true, true) => true,
        }
    }
}

/// Sorted by field, with no test that every packet passes, or none. An address comes with its
/// family, and a port with its protocols. The default is every packet.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Case(Vec<(Field, Test)>);

impl Case {
    pub const ANY: Self = Self(Vec::new());

    /// For a test that some packet passes.
    pub fn of(field: Field, test: impl Into<Test>) -> Self {
        Self(vec![(field, test.into())])
    }

    pub fn of_family(family: Family) -> Self {
        Self::of(Field::Family, Values::one(family as u128))
    }

    pub fn of_network(field: Field, network: IpNet) -> Self {
        let family = || Self::of_family(Family::of(network));
        family().and(field, Item::network(network).interval()).unwrap_or_else(family)
    }

    pub fn tests(&self) -> impl DoubleEndedIterator<Item = (Field, &Test)> + Clone {
        self.0.iter().map(|(field, test)| (*field, test))
    }

    pub fn test(&self, field: Field) -> Option<&Test> {
        self.0.iter().find(|(own, _)| *own == field).map(|(_, test)| test)
    }

    /// The values that the field must have one of.
    pub fn required(&self, field: Field) -> Option<&Values> {
        self.test(field).filter(|test| !test.negated).map(|test| &test.values)
    }

    pub fn family(&self) -> Option<Family> {
        Family::BOTH.get(self.required(Field::Family)?.only()? as usize).copied()
    }

    pub fn has_address(&self) -> bool {
        self.tests().any(|(field, _)| field.syntax() == Syntax::Address)
    }

    /// The intervals in all its lists.
    pub fn size(&self) -> usize {
        self.tests().filter(|(field, _)| *field != Field::Family).map(|(_, test)| test.values.intervals().len()).sum()
    }

    pub fn field_with(&self, reach: Reach) -> Option<Field> {
        self.tests().map(|(field, _)| field).find(|field| field.facts().reach == reach)
    }

    /// With one more test; `None` where no packet passes them all.
    pub fn and(self, field: Field, test: impl Into<Test>) -> Option<Self> {
        let test = test.into();
        let mut test = self.test(field).map(|own| own.intersect(&test)).unwrap_or(test);
        let domain = field.domain(self.family());
        if let Some(both) = domain.filter(|domain| *domain == (0, 1) && test.negated) {
            test = Values::from(both).without(&test.values).into();
        }
        let mut case = self.ignoring(field);
        let lists_all = domain.is_some_and(|domain| test.values.spans(domain));
        if lists_all || test.values.is_empty() {
            return (lists_all != test.negated).then_some(case);
        }
        case.0.reserve_exact(1);
        case.0.insert(case.0.partition_point(|(own, _)| *own < field), (field, test));
        Some(case)
    }

    pub fn ignoring(mut self, field: Field) -> Self {
        self.0.retain(|(own, _)| *own != field);
        self
    }

    pub fn within(&self, family: Family) -> Option<Self> {
        match self.family() {
            Some(own) => (own == family).then(|| self.clone()),
            None => self.clone().and(Field::Family, Values::one(family as u128)),
        }
    }

    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let start = self.meets(other).then(|| self.clone())?;
        other.tests().try_fold(start, |case, (field, test)| case.and(field, test.clone()))
    }

    /// A quick `intersect`, which takes two negated lists to leave some value out.
    pub fn meets(&self, other: &Self) -> bool {
        self.tests().all(|(field, own)| other.test(field).is_none_or(|other| own.meets(other)))
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.tests().all(|(field, own)| other.test(field).is_some_and(|other| own.covers(other)))
    }

    /// The packets that `other` leaves, as at most one case for each of its tests.
    pub fn without(&self, other: &Self) -> Vec<Self> {
        if self.intersect(other).is_none() {
            return vec![self.clone()];
        }
        let (mut pieces, mut rest) = (Vec::new(), Some(self.clone()));
        for (field, test) in other.tests() {
            pieces.extend(rest.clone().and_then(|rest| rest.and(field, test.clone().opposite())));
            rest = rest.and_then(|rest| rest.and(field, test.clone()));
        }
        pieces
    }

    /// A case that covers both, and is their union where they differ in one field.
    pub fn hull(&self, other: &Self) -> Self {
        let is_comparable = |field: Field| field.syntax() != Syntax::Address || self.family() == other.family();
        let shared = self.tests().filter(|(field, _)| is_comparable(*field));
        let unions = shared.filter_map(|(field, own)| Some((field, own.union(other.test(field)?))));
        unions.fold(Self::default(), |hull, (field, test)| hull.and(field, test).unwrap_or_default())
    }

    pub fn holds(&self, packet: &Packet) -> bool {
        self.tests().all(|(field, test)| test.holds(packet.value(field)))
    }

    /// The same connections, seen in packets that travel the other way.
    pub fn reversed(&self) -> Self {
        let mut tests: Vec<_> = self.tests().map(|(field, test)| (field.reversed(), test.clone())).collect();
        tests.sort_by_key(|(field, _)| *field);
        Self(tests)
    }

    /// Tidied, with one case for those that differ only in one list.
    pub fn joined(cases: Vec<Self>) -> Vec<Self> {
        if cases.len() < 2 {
            return cases;
        }
        let join = |cases: Vec<Self>, field: Field| {
            let mut alike: BTreeMap<(Self, Option<bool>), Vec<Self>> = BTreeMap::new();
            for case in cases {
                let is_negated = case.test(field).map(|test| test.negated);
                alike.entry((case.clone().ignoring(field), is_negated)).or_default().push(case);
            }
            alike.into_values().filter_map(|cases| Self::hull_of(&Vec::from_iter(&cases))).collect()
        };
        // Taken apart first, so that the result does not depend on how the cases were grouped.
        let by_family = cases.iter().flat_map(|case| Family::BOTH.map(|family| case.within(family))).flatten();
        let pieces = by_family.flat_map(|case| match case.required(Field::Proto) {
            Some(all) => all.points().filter_map(|one| case.clone().and(Field::Proto, Values::one(one))).collect(),
            None => vec![case],
        });
        let fields = Field::all().rev().filter(|field| cases.iter().any(|case| case.test(*field).is_some()));
        Self::tidied(fields.filter(|field| *field != Field::Family).fold(pieces.collect(), join))
    }

    /// By halves, so that long lists are not copied for each case.
    pub fn hull_of(cases: &[&Self]) -> Option<Self> {
        match cases {
            [] => None,
            [only] => Some((*only).clone()),
            _ => Some(Self::hull_of(&cases[..cases.len() / 2])?.hull(&Self::hull_of(&cases[cases.len() / 2..])?)),
        }
    }

    /// Sorted and once each, with one case for two that differ only in their family.
    pub fn tidied(cases: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let cases = Vec::from_iter(cases);
        if cases.len() < 2 {
            return cases;
        }
        let mut cases = BTreeSet::from_iter(cases);
        let has_twin = |case: &&Self| case.family() == Some(Family::V4) && !case.has_address();
        let bare: Vec<Self> = cases.iter().filter(has_twin).map(|case| case.clone().ignoring(Field::Family)).collect();
        for case in bare {
            let twins = Family::BOTH.map(|family| case.within(family));
            if twins.iter().flatten().all(|twin| cases.contains(twin)) {
                for twin in twins.iter().flatten() {
                    cases.remove(twin);
                }
                cases.insert(case);
            }
        }
        cases.into_iter().collect()
    }
}
