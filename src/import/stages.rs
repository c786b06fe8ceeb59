//! Puts together the cases that the compiler took apart into rules and chains.

use std::collections::BTreeMap;

use crate::compile::lists::{self, MOST_MULTIPLIED};
use crate::firewall::Backend;
use crate::matching::Case;
use crate::model::{Effect, Rule};

/// Beyond the most that the compiler nests, so that a loop made by hand ends.
const DEEPEST: usize = 16;

pub struct ListChains<'a> {
    pub rules: &'a BTreeMap<String, Vec<Rule>>,
    pub backend: &'static dyn Backend,
}

impl ListChains<'_> {
    /// The cases behind one class's rules. Those that a jump leads nowhere readable from are left out.
    pub fn cases(&self, mut rules: &[&Rule]) -> Vec<Case> {
        let mut cases = Vec::new();
        while let Some(first) = rules.first() {
            // nftables may take a product for each family.
            let alike = rules.iter().take(2 * MOST_MULTIPLIED).take_while(|rule| rule.effects == first.effects).count();
            let mut products = (2..=alike).rev().filter_map(|length| Some((length, self.product(&rules[..length])?)));
            let (length, head) = products.next().unwrap_or((1, first.case.clone()));
            cases.extend(first.leads_to().into_iter().try_fold(head, |head, chain| self.past(head, chain, DEEPEST)));
            rules = &rules[length..];
        }
        cases
    }

    /// The case that multiplies out to exactly these rules.
    fn product(&self, rules: &[&Rule]) -> Option<Case> {
        let hull = hull(rules)?;
        let parts = lists::by_family(&hull, self.backend);
        let heads = parts.iter().flat_map(|case| lists::stages(case, self.backend, MOST_MULTIPLIED).head);
        heads.eq(rules.iter().map(|rule| rule.case.clone())).then_some(hull)
    }

    /// The packets of `case` that a chain of lists marks.
    fn past(&self, case: Case, chain: &str, depth: usize) -> Option<Case> {
        let rules = self.rules.get(chain).filter(|rules| depth > 0 && rules.iter().all(Rule::is_understood))?;
        let (exceptions, list): (Vec<&Rule>, Vec<&Rule>) =
            rules.iter().partition(|rule| rule.effect() == Some(&Effect::Return));
        let mut case = case.intersect(&hull(&list)?)?;
        // An exception's own test comes after the family and the protocol that it needs.
        let own_field = |rule: &Rule| rule.case.tests().next_back().map(|(field, _)| field);
        for alike in exceptions.chunk_by(|a, b| own_field(a) == own_field(b)) {
            let (field, excepted) = (own_field(alike[0])?, hull(alike)?);
            case = case.and(field, excepted.test(field)?.clone().opposite())?;
        }
        list[0].leads_to().into_iter().try_fold(case, |case, next| self.past(case, next, depth - 1))
    }
}

fn hull(rules: &[&Rule]) -> Option<Case> {
    match rules {
        [] => None,
        [only] => Some(only.case.clone()),
        _ => Some(hull(&rules[..rules.len() / 2])?.hull(&hull(&rules[rules.len() / 2..])?)),
    }
}
