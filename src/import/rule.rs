//! A firewall rule, whichever back end listed it.

use crate::model::Handle;
use crate::policy::Case;

#[derive(Default)]
pub struct Rule {
    /// Each must hold, or with its flag set, must not.
    pub tests: Vec<(Test, bool)>,
    pub target: Target,
    pub comment: Option<String>,
    /// How a policy's key differs from the test that it stands for.
    pub inexact: Option<&'static str>,
}

pub enum Test {
    /// Any of these.
    Packet(Vec<Case>),
    /// Interfaces; a final `+` stands for anything.
    In(String),
    Out(String),
    Mark(Masked),
    ConnectionMark(Masked),
    /// Whether it holds for a connection's first packet, and for the later ones.
    State {
        first: bool,
        later: bool,
    },
    /// One that no policy has a key for.
    Unknown(String),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Masked {
    pub value: u32,
    pub mask: u32,
}

impl Masked {
    pub fn holds(self, mark: u32) -> bool {
        mark & self.mask == self.value
    }

    pub fn set_in(self, mark: u32) -> u32 {
        mark & !self.mask ^ self.value
    }
}

#[derive(Default, PartialEq)]
pub enum Target {
    Mark(Masked),
    ConnectionMark(Masked),
    /// The bits that are copied, and those that are cleared first.
    Save {
        from: u32,
        to: u32,
    },
    Restore {
        from: u32,
        to: u32,
    },
    Classify(Handle),
    /// A chain, or a target that has no say in a packet's class.
    Jump(String),
    Goto(String),
    Return,
    /// Ends the hook.
    Accept,
    /// Marks the packet as its address's element in this set says.
    LookUp {
        set: String,
        is_source: bool,
    },
    /// May choose a class in a way that no policy can.
    Unknown(String),
    #[default]
    None,
}

/// Splits at spaces outside double quotes, and drops the quotes.
pub fn words(text: &str) -> Vec<String> {
    let (mut words, mut is_quoted, mut chars) = (vec![String::new()], false, text.chars());
    while let Some(c) = chars.next() {
        match c {
            '"' => is_quoted = !is_quoted,
            ' ' if !is_quoted => words.push(String::new()),
            c => {
                let c = if c == '\\' && is_quoted { chars.next().unwrap_or(c) } else { c };
                words.last_mut().into_iter().for_each(|word| word.push(c));
            }
        }
    }
    words
}

pub fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let value = text.strip_prefix("0x").map_or(text.parse(), |hex| u64::from_str_radix(hex, 16));
    value.ok()?.try_into().ok()
}

/// `VALUE` or `VALUE/MASK`.
pub fn masked(text: &str) -> Option<Masked> {
    let (value, mask) = text.split_once('/').unwrap_or((text, "0xffffffff"));
    Some(Masked { value: number(value)?, mask: number(mask)? })
}

pub fn handle(text: &str) -> Option<Handle> {
    let (major, minor) = text.split_once(':')?;
    Some(Handle::new(u16::from_str_radix(major, 16).ok()?, u16::from_str_radix(minor, 16).ok()?))
}
