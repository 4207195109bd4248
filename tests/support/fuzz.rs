//! Seeded fuzzing by mutation. `KVFERRY_FUZZ=100` runs a hundred times the cases.

use fastrand::Rng;
use std::panic::{AssertUnwindSafe, catch_unwind};

const NUMBERS: &str = "0 1 -1 2 3 7 -8 255 1024 1025 65535 65536 262144 1048576 16777216 2147483648 4294967296 \
    1099511627776 281474976710656 9223372036854775807 -9223372036854775808 18446744073709551615 \
    340282366920938463463374607431768211456 0.5 1e308 1e-320 nan inf";
const ODDITIES: [&str; 16] =
    ["\0", "\r\n", "\u{feff}", "\u{1b}[2J", "é", "𝟙", "\"", "[", "]", "{", "}", ":", ",", "/", "-", "null"];

/// Runs `cases` cases, each of which says whether its input was accepted. Both must happen, or little was tested.
#[track_caller]
pub fn fuzz(cases: u64, mut case: impl FnMut(&mut Rng) -> bool) {
    let times = std::env::var("KVFERRY_FUZZ").map_or(1, |times| times.parse().expect("KVFERRY_FUZZ is a number"));
    let (cases, mut accepted) = (cases * times, 0);
    for seed in 0..cases {
        let result = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        accepted += u64::from(result.unwrap_or_else(|_| panic!("case {seed} failed")));
    }
    println!("{accepted} of {cases} cases were accepted");
    assert!((cases / 50..cases - cases / 50).contains(&accepted), "{accepted} of {cases} cases were accepted");
}

/// Changes a few of the words and numbers of a text, mostly so that it keeps its syntax.
pub fn text(rng: &mut Rng, sample: &str) -> String {
    let is_word = |c: char| c.is_alphabetic() || c == '_';
    let letters: Vec<_> = sample.chars().collect();
    let alike = |a: &char, b: &char| is_word(*a) && is_word(*b) || a.is_ascii_digit() && b.is_ascii_digit();
    let original: Vec<String> = letters.chunk_by(alike).map(String::from_iter).chain([String::new()]).collect();
    let starting =
        |with: &dyn Fn(char) -> bool| (0..original.len()).filter(|&at| original[at].starts_with(with)).collect();
    let (words, numbers): (Vec<_>, Vec<_>) = (starting(&is_word), starting(&|c| c.is_ascii_digit()));
    let mut tokens = original.clone();
    for _ in 0..rng.choice([1, 1, 2, 4]).unwrap() {
        let (any, other) = (rng.usize(..tokens.len()), rng.usize(..tokens.len()));
        let (word, number) = (*rng.choice(&words).unwrap_or(&any), *rng.choice(&numbers).unwrap_or(&any));
        match rng.u8(..12) {
            0..5 => tokens[number] = rng.choice(NUMBERS.split(' ').collect::<Vec<_>>()).unwrap().into(),
            5 => tokens[number].clone_from(&original[*rng.choice(&numbers).unwrap_or(&any)]),
            6 => tokens[number].insert(0, '-'),
            7 => tokens[word].clone_from(&original[*rng.choice(&words).unwrap_or(&any)]),
            8 => tokens[word] = tokens[word].to_uppercase(),
            9 => tokens[any] += &rng.choice(ODDITIES).unwrap().repeat(rng.choice([1, 1, 300]).unwrap()),
            10 => tokens[any..].iter_mut().take(rng.choice([1, 3, 20, usize::MAX]).unwrap()).for_each(String::clear),
            _ => tokens[any] += &original[any.min(other)..any.max(other)].concat(),
        }
    }
    tokens.concat()
}

/// Changes one place of a message whose integers are of variable length.
pub fn bytes(rng: &mut Rng, sample: &[u8]) -> Vec<u8> {
    let (mut bytes, at) = (sample.to_vec(), rng.usize(..sample.len()));
    match rng.u8(..8) {
        0 => bytes.truncate(at),
        1 => drop(bytes.remove(at)),
        2 => bytes[at] = rng.u8(..),
        3 | 4 => drop(bytes.splice(at..=at, [0xff].repeat(rng.choice([2, 4, 8, 9]).unwrap()).into_iter().chain([1]))),
        _ => bytes[at] = bytes[at].wrapping_add_signed(rng.choice([-2, -1, 1, 2, 9]).unwrap()),
    }
    bytes
}
