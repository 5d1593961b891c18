// The older releases that the peer ranges allow. They are given the types of the current ones.
import { describe } from '@jest/globals';
import oldestIoredis from 'ioredis-oldest';
import ioredis5 from 'ioredis5';
import { clusterListingCases } from '../../stores/cluster-listing.js';
import { contractCases, failureCases, type Ioredis } from '../../stores/ioredis-cases.js';
import { describeWith } from '../../support/tools.js';

describeWith(['redis-server'], 'RedisStore', () => {
  const latest5 = ioredis5 as unknown as Ioredis;
  // Its module is the class, and has no `Redis` member.
  const oldest = { Redis: oldestIoredis, Cluster: oldestIoredis.Cluster } as unknown as Ioredis;
  describe('the contract', () => contractCases({ 'ioredis 5': latest5, 'ioredis 5.0': oldest }));
  describe('under ioredis 5', () => failureCases(latest5));
  describe('listing a Cluster', () =>
    clusterListingCases({
      'ioredis 5': (nodes, keyPrefix) => new latest5.Cluster(nodes, { keyPrefix }),
      'ioredis 5.0': (nodes, keyPrefix) => new oldest.Cluster(nodes, { keyPrefix }),
    }));
});
