//! Runs compiled rules on a packet, as the kernel would.

use qosctl::matching::{Field, Packet};
use qosctl::model::{Effect, Guard, Handle, Mark, Ruleset};

#[derive(Default)]
pub struct Walk {
    pub priority: Option<Handle>,
    pub mark: u32,
    pub connection_mark: u32,
    pub rules: usize,
    /// Once a rule has set it.
    pub dscp: Option<u8>,
}

/// nftables refuses deeper nesting.
const MOST_LEVELS: usize = 15;

impl Walk {
    fn mark_of(&mut self, mark: Mark) -> &mut u32 {
        if mark == Mark::Packet { &mut self.mark } else { &mut self.connection_mark }
    }

    /// The packet is its connection's first.
    pub fn through(&mut self, ruleset: &Ruleset, chain: &str, packet: &Packet, level: usize) {
        assert!(level <= MOST_LEVELS);
        for rule in ruleset.chains[chain].iter() {
            self.rules += 1;
            let dscp = self.dscp;
            let holds = |guard: &Guard| match guard {
                Guard::Mark { of, bits, negated } => bits.holds(*self.mark_of(*of)) != *negated,
                Guard::Local { holds, .. } => (packet.value(Field::Local) == Some(1)) == *holds,
                guard => *guard == Guard::Unconfirmed,
            };
            assert!(
                dscp.is_none() || rule.case.test(Field::Dscp).is_none(),
                "a rule tests a DSCP that another has set"
            );
            if !(rule.case.holds(packet) && rule.guards.iter().all(holds)) {
                continue;
            }
            for effect in &rule.effects {
                match effect {
                    Effect::SetMark(mark, bits) => *self.mark_of(*mark) = bits.set_in(*self.mark_of(*mark)),
                    &Effect::CopyMark { to, read, cleared } => {
                        let source = if to == Mark::Packet { self.connection_mark } else { self.mark };
                        *self.mark_of(to) = *self.mark_of(to) & !cleared ^ source & read;
                    }
                    Effect::Classify(class) => self.priority = Some(*class),
                    Effect::SetDscp(dscp) => self.dscp = Some(*dscp),
                    Effect::Jump(next) => self.through(ruleset, next, packet, level + 1),
                    Effect::Goto(next) => return self.through(ruleset, next, packet, level + 1),
                    Effect::Return => return,
                    other => panic!("the compiler wrote {other:?}"),
                }
            }
        }
    }
}
