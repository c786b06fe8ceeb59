//! The pieces that both programs' listings are made of.

use crate::model::{Handle, Masked};

/// Splits at spaces outside double quotes. Each of `punctuation`, which is ASCII, is a word of its own.
pub fn split<'a>(text: &'a str, punctuation: &[u8]) -> Vec<&'a str> {
    const USUAL_WORDS: usize = 16;
    let (mut words, mut start, mut is_quoted, mut is_escaped) = (Vec::with_capacity(USUAL_WORDS), 0, false, false);
    let mut add = |word: &'a str| words.extend((!word.is_empty()).then_some(word));
    for (at, byte) in text.bytes().enumerate() {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        if !is_quoted && (byte.is_ascii_whitespace() || punctuation.contains(&byte)) {
            add(&text[start..at]);
            add(text[at..=at].trim_ascii());
            start = at + 1;
        }
    }
    add(&text[start..]);
    words
}

pub fn unquoted(word: &str) -> String {
    let Some(inner) = word.strip_prefix('"').and_then(|word| word.strip_suffix('"')) else { return word.into() };
    let mut is_escaped = false;
    let is_text = |c: &char| {
        is_escaped = *c == '\\' && !is_escaped;
        !is_escaped
    };
    inner.chars().filter(is_text).collect()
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
