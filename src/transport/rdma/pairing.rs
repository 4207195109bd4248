//! Which of two ranks' adapters to join. Pure. Names and positions mean nothing across hosts, so neither is matched.

use super::nic::Placement;

/// A rail of the end that posts, and a rail of the other.
pub(super) type Ends = [usize; 2];

/// How many of a pair's ends are far. A pair carries bytes only while no better one works.
pub(super) fn tier(ends: [&Placement; 2]) -> usize {
    ends.iter().filter(|end| !end.near).count()
}

/// Both ends' rails, each nearest first.
#[derive(Clone, Copy)]
pub(super) struct Rails<'a>(pub [&'a [Placement]; 2]);

impl<'a> Rails<'a> {
    pub fn all(self) -> impl Iterator<Item = Ends> {
        let [ours, theirs] = self.0.map(<[_]>::len);
        (0..ours).flat_map(move |own| (0..theirs).map(move |other| [own, other]))
    }

    pub fn tier(self, ends: Ends) -> usize {
        tier(self.placements(ends))
    }

    fn placements(self, [own, other]: Ends) -> [&'a Placement; 2] {
        [&self.0[0][own], &self.0[1][other]]
    }

    fn share_a_subnet(self, [own, other]: Ends) -> bool {
        self.0[0][own].subnet.is_some() && self.0[0][own].subnet == self.0[1][other].subnet
    }

    /// Whether subnets say which rails reach each other. If not, the fabric is routed or has no subnets.
    fn are_known(self) -> bool {
        self.all().any(|ends| self.share_a_subnet(ends))
    }

    pub fn first_choice(self) -> Vec<Ends> {
        let known = self.are_known();
        self.choose(|ends| !known || self.share_a_subnet(ends))
    }

    /// What else to probe, when only `working` of the first choice work.
    pub fn second_choice(self, first: &[Ends], working: &[Ends]) -> Vec<Ends> {
        let failed: Vec<_> = first.iter().filter(|ends| !working.contains(ends)).collect();
        let wanted = |ends: &Ends| {
            working.is_empty()
                || !self.are_known() && failed.iter().any(|failed| failed[0] == ends[0] || failed[1] == ends[1])
        };
        self.all().filter(|ends| !first.contains(ends) && wanted(ends)).collect()
    }

    /// A first choice that failed stays, to be used once it is back, unless both its rails work with other partners.
    pub fn last_choice(self, first: &[Ends], working: &[Ends]) -> Vec<Ends> {
        let mut chosen = self.choose(|ends| working.contains(&ends));
        let is_dead = |ends: &Ends| (0..2).any(|end| working.iter().all(|other| other[end] != ends[end]));
        chosen.extend(first.iter().filter(|ends| is_dead(ends)));
        chosen
    }

    /// Gives every near rail a partner, evenly. Far rails come in only as needed for there to be two pairs.
    fn choose(self, reaches: impl Fn(Ends) -> bool) -> Vec<Ends> {
        let mut chosen: Vec<Ends> = Vec::new();
        for tier in 0..=2 {
            let settled = chosen.len();
            for (end, rail) in (0..2).flat_map(|end| (0..self.0[end].len()).map(move |rail| (end, rail))) {
                let enough = if tier == 2 { chosen.len() } else { settled } >= 2;
                let leads = tier == 2 || self.0[end][rail].near;
                if enough || !leads || chosen[settled..].iter().any(|ends| ends[end] == rail) {
                    continue;
                }
                let candidates =
                    self.all().filter(|&ends| ends[end] == rail && self.tier(ends) == tier && reaches(ends));
                let uses = |ends: &Ends| chosen.iter().filter(|other| other[1 - end] == ends[1 - end]).count();
                chosen.extend(candidates.min_by_key(uses));
            }
        }
        chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first `near` of them are near. Rail 0 stands for no subnet.
    fn host(rails: &[u8], near: usize) -> Vec<Placement> {
        let subnet = |rail| (rail > 0).then(|| format!("10.0.{rail}.0/24").parse().unwrap());
        let rails = rails.iter().enumerate();
        rails
            .map(|(index, &rail)| Placement {
                name: String::new(),
                near: index < near,
                subnet: subnet(rail),
                gid: None,
            })
            .collect()
    }

    fn first(ours: &[Placement], theirs: &[Placement]) -> Vec<Ends> {
        Rails([ours, theirs]).first_choice()
    }

    #[test]
    fn unequal_numbers_of_rails_are_all_used_evenly() {
        assert_eq!(first(&host(&[0; 4], 4), &host(&[0; 2], 2)), [[0, 0], [1, 1], [2, 0], [3, 1]]);
        assert_eq!(first(&host(&[0; 2], 2), &host(&[0; 3], 3)), [[0, 0], [1, 1], [0, 2]]);
    }

    #[test]
    fn rails_pair_by_subnet_when_a_missing_card_shifts_them() {
        assert_eq!(first(&host(&[1, 2, 3, 4], 4), &host(&[1, 3, 4], 3)), [[0, 0], [2, 1], [3, 2]]);
    }

    #[test]
    fn ranks_on_different_isolated_rails_each_lend_a_far_adapter() {
        assert_eq!(first(&host(&[1, 2, 3, 4], 1), &host(&[3, 4, 1, 2], 1)), [[0, 2], [2, 0]]);
    }

    #[test]
    fn a_single_pair_gets_spares_that_survive_either_of_its_ends() {
        assert_eq!(first(&host(&[1, 2, 3], 1), &host(&[1, 3, 2], 1)), [[0, 0], [1, 2]]);
        assert_eq!(first(&host(&[7, 7, 7], 1), &host(&[7, 7, 7], 1)), [[0, 0], [0, 1], [1, 0]]);
    }

    #[test]
    fn probes_find_the_pairs_where_no_subnets_match() {
        let (ours, theirs) = (host(&[1, 2], 2), host(&[8, 9], 2));
        let (rails, crossed) = (Rails([&ours, &theirs]), [[0, 1], [1, 0]]);
        let first = rails.first_choice();
        assert_eq!(rails.second_choice(&first, &[]), crossed);
        assert_eq!(rails.last_choice(&first, &crossed), crossed);
        assert!(rails.second_choice(&first, &first).is_empty());
    }

    #[test]
    fn a_dead_rail_is_kept_for_when_it_is_back() {
        let both = host(&[1, 2], 2);
        let (rails, first) = (Rails([&both, &both]), [[0, 0], [1, 1]]);
        assert!(rails.second_choice(&first, &[[0, 0]]).is_empty());
        assert_eq!(rails.last_choice(&first, &[[0, 0]]), first);
    }
}
