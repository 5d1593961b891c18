import { describe } from '@jest/globals';
import { Cluster, Redis } from 'ioredis';
import { describeWith } from '../support/tools.js';
import { contractCases, failureCases } from './ioredis-cases.js';

describeWith(['redis-server'], 'RedisStore over ioredis', () => {
  describe('the contract', () => contractCases({ 'ioredis 6': { Redis, Cluster } }));
  failureCases({ Redis, Cluster });
});
