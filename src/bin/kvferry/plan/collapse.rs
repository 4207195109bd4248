//! Shortens lists of numbers, names and rows.

use crate::text;
use itertools::Itertools;
use std::ops::Range;

/// Writes numbers as ranges, like `0-3,8`.
pub fn ranges(numbers: impl IntoIterator<Item = usize>) -> String {
    runs(numbers).join(",")
}

fn runs(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    let runs = numbers.into_iter().sorted().dedup().map(|number| (number, number));
    let runs = runs.coalesce(|run, next| if run.1 + 1 == next.0 { Ok((run.0, next.1)) } else { Err((run, next)) });
    runs.map(|(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") }).collect()
}

/// Lines for tensor names: each name with `*` for its layer number, and then the layers.
pub fn names(names: &[String]) -> Vec<String> {
    let split = names.iter().map(|name| split_layer(name)).collect_vec();
    let layers_of = split.iter().cloned().into_group_map();
    let mut lines = Vec::new();
    for (layers, patterns) in &split.iter().map(|(pattern, _)| pattern).unique().chunk_by(|&name| &layers_of[name]) {
        lines.extend(patterns.cloned());
        let layers = layers.iter().flatten().copied().collect_vec();
        let count = text::counted(layers.len(), "layer");
        match runs(layers).as_slice() {
            [] => {}
            [first, second, _, _, _, .., before, last] => {
                lines.push(format!("  {count}: {first},{second},...,{before},{last}"));
            }
            few => lines.push(format!("  {count}: {}", few.join(","))),
        }
    }
    lines
}

/// A layer number is the first part of a name that is all digits.
pub fn split_layer(name: &str) -> (String, Option<usize>) {
    let mut parts = name.split('.').collect_vec();
    let layer = parts.iter_mut().find_map(|part| part.parse().ok().inspect(|_| *part = "*"));
    (parts.join("."), layer)
}

/// The rows that a reader can work out, because they continue a pattern that the rows before them show.
pub fn predictable(rows: &[Vec<usize>]) -> Option<Range<usize>> {
    let step = |(from, to): (&Vec<usize>, &Vec<usize>)| {
        (from.len(), to.len(), from.iter().zip(to).map(|(from, to)| to.wrapping_sub(*from)).collect_vec())
    };
    let period = (1..=rows.len() / 2).find(|&period| rows.iter().zip(&rows[period..]).map(step).all_equal())?;
    Some(period + 1..rows.len() - 1).filter(|hidden| hidden.len() > 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rows_that_continue_a_pattern_are_left_out() {
        let mut rows = (0..8).map(|rank| vec![rank, rank / 2]).collect_vec();
        assert_eq!(predictable(&rows), Some(3..7));
        rows[5][1] = 0;
        assert_eq!(predictable(&rows), None);
    }
}
