import type { ClusterNode } from './driver.js';

/** Which masters hold a Cluster's keys. */
export interface Layout {
  readonly masters: readonly ClusterNode[];
  /** Changes when a slot moves, or a replica is promoted. */
  readonly signature: string;
}

/** A line of CLUSTER NODES. */
interface Member {
  readonly id: string;
  readonly isMyself: boolean;
  readonly epoch: string;
  /** Ranges, and in brackets the slots that are moving. A node tells only of its own that move. */
  readonly slots: string;
}

/** Undefined while a slot is moving, or if `nodes` lacks a master that one of them knows of. */
export async function layoutOf(nodes: readonly ClusterNode[]): Promise<Layout | undefined> {
  const views = await Promise.all(
    nodes.map(async (node) => ({ node, owners: ownersIn(await node.clusterNodes()) })),
  );
  const masters = new Map<string, Member & { node: ClusterNode }>();
  for (const { node, owners } of views) {
    const self = owners.find(({ isMyself }) => isMyself);
    if (self) masters.set(self.id, { ...self, node });
  }
  const isSettled = views.every(({ owners }) =>
    owners.every(({ id, slots }) => masters.has(id) && !slots.includes('[')),
  );
  if (!isSettled || masters.size === 0) return undefined;

  const found = [...masters.values()];
  const marks = found.map(({ id, epoch, slots }) => `${id} ${epoch} ${slots}`);
  return { masters: found.map(({ node }) => node), signature: marks.sort().join() };
}

function ownersIn(text: string): Member[] {
  return text
    .split('\n')
    .map((line) => {
      const [id = '', , flags = '', , , , epoch = '', , ...slots] = line.trim().split(' ');
      return { id, isMyself: flags.includes('myself'), epoch, slots: slots.join(' ') };
    })
    .filter(({ slots }) => slots !== '');
}
