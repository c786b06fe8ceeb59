//! Puts together the cases that the compiler took apart into rules and chains.

use std::collections::{BTreeMap, HashSet};

use crate::matching::Case;
use crate::model::names::{self, LIST_ROLE, TREE_ROLE};
use crate::model::{Chain, Effect, Rule};

/// Beyond the most that the compiler nests, so that a loop made by hand ends.
const DEEPEST: usize = 16;

pub struct OwnChains<'a>(pub &'a BTreeMap<String, Chain>);

impl<'a> OwnChains<'a> {
    /// The chain's rules in the order that they run, with those of each chain that `is_part` of it
    /// in place of the rule that leads there.
    pub fn flattened(&self, chain: &'a str, is_part: &dyn Fn(&Rule, &str) -> bool) -> Vec<&'a Rule> {
        let own = |chain: &str| self.0.get(chain).map_or(&[][..], |rules| rules).iter().rev();
        let (mut waiting, mut seen, mut rules) = (Vec::from_iter(own(chain)), HashSet::from([chain]), Vec::new());
        while let Some(rule) = waiting.pop() {
            match rule.leads_to().filter(|next| is_part(rule, next)) {
                Some(next) if seen.insert(next) => waiting.extend(own(next)),
                Some(_) => {}
                None => rules.push(rule),
            }
        }
        rules
    }

    /// The packets that a rule acts on past its lists, and what it does to them.
    pub fn past_lists(&self, rule: &'a Rule) -> Option<(Case, &'a Effect)> {
        let (mut case, mut effect) = (rule.case.clone(), rule.effect()?);
        for _ in 0..DEEPEST {
            let Some(chain) = effect.chain().filter(|chain| names::has_role(chain, LIST_ROLE)) else {
                return Some((case, effect));
            };
            let rules = self.flattened(chain, &|_, next| names::has_role(next, TREE_ROLE));
            rules.iter().all(|rule| rule.is_understood()).then_some(())?;
            let (exceptions, list): (Vec<&Rule>, Vec<&Rule>) =
                rules.into_iter().partition(|rule| rule.effect() == Some(&Effect::Return));
            case = case.intersect(&hull(&list)?)?;
            // An exception's own test comes after the family and the protocol that it needs.
            let own_field = |rule: &Rule| rule.case.tests().next_back().map(|(field, _)| field);
            for alike in exceptions.chunk_by(|a, b| own_field(a) == own_field(b)) {
                let (field, excepted) = (own_field(alike[0])?, hull(alike)?);
                case = case.and(field, excepted.test(field)?.clone().opposite())?;
            }
            effect = list[0].effect()?;
        }
        None
    }
}

fn hull(rules: &[&Rule]) -> Option<Case> {
    Case::hull_of(&Vec::from_iter(rules.iter().map(|rule| &rule.case)))
}
