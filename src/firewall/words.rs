//! The pieces that both programs' listings are made of.

use crate::model::{Handle, Masked};

/// Splits at spaces outside double quotes. Each of `punctuation` is a word of its own.
pub fn split<'a>(text: &'a str, punctuation: &[char]) -> Vec<&'a str> {
    let (mut words, mut start, mut is_quoted, mut is_escaped) = (Vec::new(), 0, false, false);
    for (at, c) in text.char_indices() {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        if !is_quoted && (c.is_ascii_whitespace() || punctuation.contains(&c)) {
            words.extend([&text[start..at], text[at..=at].trim_ascii()]);
            start = at + 1;
        }
    }
    words.push(&text[start..]);
    words.retain(|word| !word.is_empty());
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
