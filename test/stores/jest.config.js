import { common, STORE_ROOTS } from '../../jest.config.js';

export default { ...common, roots: STORE_ROOTS };
