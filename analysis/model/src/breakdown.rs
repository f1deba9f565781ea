//! The roles that a block can have, and a sum of bytes for each.

use std::ops::{Index, IndexMut};

use whyoom_trace::{open_enum, records};

open_enum! {
    /// What a block is for. `docs/findings.md` defines each role.
    pub enum Role {
        Unknown,
        Parameters,
        OptimizerState,
        /// Made before the first step and not a parameter, as a dataset is.
        SetUp,
        /// Made in an earlier step, at a site whose growth is a leak.
        Leaked,
        Gradients,
        Inputs,
        /// Saved by autograd for the backward pass.
        Activations,
        Temporaries,
        Workspaces,
        KvCache,
        Communication,
    }

}

impl Role {
    /// The order of a timeline's series, which thinned traces store. New roles go last.
    pub const ALL: [Role; 12] = [
        Role::Parameters,
        Role::OptimizerState,
        Role::SetUp,
        Role::Leaked,
        Role::Gradients,
        Role::Inputs,
        Role::Activations,
        Role::Temporaries,
        Role::Workspaces,
        Role::KvCache,
        Role::Communication,
        Role::Unknown,
    ];

    /// The role's index in [`Role::ALL`], where `Unknown` is last although it is declared first.
    #[inline]
    pub fn index(self) -> usize {
        (self as usize + Role::ALL.len() - 1) % Role::ALL.len()
    }

    /// Whether such blocks are kept on purpose for as long as a model is in use.
    pub fn is_state(self) -> bool {
        matches!(
            self,
            Role::Parameters | Role::OptimizerState | Role::Communication | Role::Workspaces
        )
    }

    /// Whether each step allocates its own blocks of this role.
    pub fn is_per_step(self) -> bool {
        matches!(self, Role::Inputs | Role::Activations | Role::Temporaries | Role::KvCache)
    }
}

/// Defines [`Breakdown`] with one named field for each role, as its JSON needs, and lets a [`Role`]
/// index it.
macro_rules! breakdown {
    ($($role:ident: $field:ident),*) => {
        records! {
            /// Bytes by [`Role`].
            #[derive(Copy)]
            pub struct Breakdown {
                $(pub $field: u64,)*
            }
        }

        impl Index<Role> for Breakdown {
            type Output = u64;

            fn index(&self, role: Role) -> &u64 {
                match role { $(Role::$role => &self.$field),* }
            }
        }

        impl IndexMut<Role> for Breakdown {
            fn index_mut(&mut self, role: Role) -> &mut u64 {
                match role { $(Role::$role => &mut self.$field),* }
            }
        }
    };
}

breakdown!(
    Parameters: parameters, OptimizerState: optimizer_state, SetUp: set_up, Leaked: leaked,
    Gradients: gradients, Inputs: inputs, Activations: activations, Temporaries: temporaries,
    Workspaces: workspaces, KvCache: kv_cache, Communication: communication, Unknown: unknown
);

impl Breakdown {
    pub fn total(&self) -> u64 {
        self.parts().iter().map(|&(_, bytes)| bytes).sum()
    }

    pub fn parts(&self) -> [(Role, u64); Role::ALL.len()] {
        Role::ALL.map(|role| (role, self[role]))
    }
}
